# One sweep on Kubernetes, with KubeRay 1.6 or later. It has never been run on a cluster. See docs/nightly.md.
# The image is yours: Ray, the farm, your jobs' dependencies, and your repository at /repository. Its torch must suit
# its CUDA and the nodes' driver, as in cluster.yaml. For `storage: s3://...`, give the workers a serviceAccountName.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: farm-nightly-
spec:
  # KubeRay's autoscaler is a container of its own, where the farm cannot read which nodes may come.
  entrypoint: >-
    farm run /repository/jobs/nightly.yaml --address auto --wait-for-nodes 20m --require-baseline --out /results/latest
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 14400
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/team/farm:latest
              env:
                - name: FARM_HISTORY
                  valueFrom:
                    secretKeyRef: {name: farm, key: history-url}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts: [{name: results, mountPath: /results}]
          volumes:
            - name: results
              persistentVolumeClaim: {claimName: farm-results}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: 2}

# A Ray cluster on AWS: a small head, and workers that scale from zero and back. See docs/nightly.md, which also
# says how to make the two instance profiles. It passes Ray's schema in a test, and has never been started on a cloud.
#
#   ray get-auth-token --generate
#   python -m pip wheel --no-deps --wheel-dir dist .
#   ray up --yes cluster.yaml
cluster_name: regression-farm
max_workers: 10
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # A stopped node would keep its disk, and cost money.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# Ray and Python must be the same on every node; put your jobs' own dependencies in an image built on this one.
# The tag `gpu` would mean CUDA 12.1. DeepSpeed compiles its kernels only if the image's CUDA is torch's, which is 13.0.
docker:
  image: rayproject/ray:2.61.0-py311-cu130
  container_name: farm
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    # It holds the driver and the monitor, and runs no stage.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default is Ubuntu 18.04, whose driver is too old for CUDA 13. Put an ami-... here to keep to one driver.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      # Ray's default profile cannot pass a role to the workers.
      IamInstanceProfile: {Name: farm-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 48, GPU: 4, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      # Ray gives workers no profile, and `storage: s3://...` needs one.
      IamInstanceProfile: {Name: farm-worker}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}]

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/farm-wheel: ./dist

setup_commands:
  - pip install "$(ls ~/farm-wheel/regression_farm-*.whl)[postgres,s3]" ray==2.61.0 torch==2.13.0 deepspeed==0.20.3

# Each is a fresh container, so there is no earlier Ray to stop.
# The dashboard stays on loopback: reach it with `ray dashboard`.
head_start_ray_commands:
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --disable-usage-stats
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379

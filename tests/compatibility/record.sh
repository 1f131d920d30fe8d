#!/bin/bash
# Writes home.tar.gz with a released farm: record.sh BIN_FOLDER_OF_THE_RELEASE
# It needs root, for a host name and a /srv of its own, which keep this machine out of the files.
set -euo pipefail
[ -n "${UNSHARED:-}" ] || UNSHARED=1 exec unshare --uts --mount bash "$0" "$@"
here=$(dirname "$(realpath "$0")")
export PATH="$1:$PATH" FARM_HOME=/srv/home FARM_SCRATCH=/srv/scratch PYTHONDONTWRITEBYTECODE=1
python -c 'import socket; socket.sethostname("node")'
mount -t tmpfs none /srv
cp -r "$here/project" /srv/project
cd /srv/project
git init --quiet
git add .

# night STATUS EDIT [FLAG...] commits the suite with one edit, runs it, and expects that exit status.
night() {
  sed "$2" "$here/project/suite.yaml" > suite.yaml
  git -c user.name=user -c user.email=user@example.com commit --quiet --all --allow-empty --message night
  farm run suite.yaml --num-cpus 4 --num-gpus 2 "${@:3}" && status=0 || status=$?
  [ "$status" = "$1" ]
}

farm run rare_events.yaml --num-cpus 4 || [ $? = 1 ]
night 0 's/SCALE: 1.5/SCALE: 1/' --repeat 3
night 1 '' -k accepted
farm accept last
night 1 's/FAULT: none/FAULT: planted/'
night 1 's/FAULT: none/FAULT: crash/' -k script -k predict
farm history --json > /srv/home/history.json
tar --create --gzip --owner=0 --group=0 --numeric-owner --file "$here/home.tar.gz" --directory /srv home

# The first process of a container. It runs one command, and talks to the runner through the folder that it is given.
# See container.py for the other end.

__farm_folder=$1

# These are the command's variables, as well as __farm_cwd, __farm_script, __farm_python and __farm_env.
source "$__farm_folder/command" || exit
# The file holds the job's secrets.
: >"$__farm_folder/command"
cd "$__farm_cwd" || exit

# As outside a container, `python` and its scripts are those of the job's interpreter.
if [[ $__farm_python ]] || ! type -P python >/dev/null; then
    if FARM_PYTHON=$(type -P "${__farm_python:-python3}"); then
        [[ $FARM_PYTHON == /* ]] || FARM_PYTHON=$PWD/$FARM_PYTHON
        export FARM_PYTHON PATH=$__farm_folder/bin:${FARM_PYTHON%/*}:$PATH
    elif [[ $__farm_python ]]; then
        echo "the image has no interpreter '$__farm_python'"
        exit 1
    fi
fi
# This is where pip puts the scripts of what `setup` installs.
export PATH=$HOME/.local/bin:$PATH

# The output goes past the engine, whose relay would deliver it after the messages of trace.sh that follow it.
exec 3>"$__farm_folder/output" 4<>"$__farm_folder/status" || exit
: >"$__farm_folder/started"
# A script's `kill 0` must not end the container.
trap : HUP INT QUIT TERM USR1 USR2
"${__farm_env[@]}" "$BASH" -o pipefail -c "$__farm_script" >&3 2>&3 3>&- 4>&-
echo $? >&4

# The container's end would kill what the command left running, before the runner has seen it. So this process waits
# until the supervisor kills it.
while :; do read -r _ <>"$__farm_folder/idle" || (($? > 128)) || exit; done

# Bash reads this file through BASH_ENV, before a script of several commands. It tells the runner of each command that
# is about to start and of how the previous one ended. See tracing.py for the other end.

__farm_folder=$FARM_TRACE __farm_shell=$$ __farm_previous= __farm_jobs= __farm_last_job= __farm_count=0
unset BASH_ENV FARM_TRACE
if [[ -n ${FARM_BASH_ENV-} ]]; then
    export BASH_ENV=$FARM_BASH_ENV
    unset FARM_BASH_ENV
    [[ -r $BASH_ENV ]] && source "$BASH_ENV"
fi

# Waits for the runner's answer, so that the runner knows exactly which output came from which command.
__farm_send() {
    local IFS=' ' answer
    printf '%s\n' "$*" >>"$__farm_folder/messages" && read -rt 10 answer <"$__farm_folder/answers"
}

__farm_collect_jobs() {
    local IFS=$' \n' job running=
    [[ $1 == wait ]] && for job in $(jobs -p); do
        builtin wait "$job"
        __farm_send job "$job" $?
    done
    for job in $__farm_jobs; do
        if kill -0 "$job"; then
            running+=" $job"
        else
            builtin wait "$job"
            __farm_send job "$job" $?
        fi
    done
    __farm_jobs=$running
}

# The arguments are $?, $LINENO and $_. Passing $_ last gives it back to the script unchanged.
__farm_trace() {
    local text=${BASH_COMMAND:0:3000} parent=$__farm_shell
    # In an exit trap, bash gives the text of this file's last command.
    [[ $text == *__farm_trace* ]] && text=exit
    # A sourced file counts as one command.
    [[ -f ${BASH_SOURCE[1]-} ]] && return
    # A long loop of builtins must stay fast.
    if ((++__farm_count > 1000)) && [[ $1 == 0 && $__farm_previous == builtin ]] && __farm_is_builtin; then return; fi
    if [[ $BASHPID != "$parent" ]]; then
        __farm_shell=$BASHPID __farm_jobs=
        # Any exit trap will do: this function runs before it, and so sees how the last command ended.
        trap : EXIT
    fi
    [[ ${!:-} != "$__farm_last_job" ]] && __farm_last_job=$! __farm_jobs+=" $!"
    __farm_send command "$BASHPID" "$parent" "$__farm_count" "$1" "${__farm_last_job:-0}" "$2" "${text//$'\n'/$'\r'}"
    # A bare `wait` forgets how its jobs ended. In a trap, bash repeats the text of the last command.
    [[ $text == wait || $text == "wait "[12\&]*\>* ]] && __farm_collect_jobs wait
    [[ $text == "$__farm_previous" || $text == exit ]] && __farm_collect_jobs ended
    __farm_previous=$text
    ((__farm_count > 1000)) && __farm_is_builtin && __farm_previous=builtin
}

__farm_is_builtin() {
    case $BASH_COMMAND in
    echo\ * | printf\ * | read\ * | for\ * | test\ * | \[* | \(\(* | : | true | *=\$\(\(*\)\)) return 0 ;;
    esac
    return 1
}

set -o functrace
trap : EXIT
trap '{ __farm_trace "$?" "$LINENO" "$_" || : "$_"; } 2>/dev/null' DEBUG

# Bash reads this file through BASH_ENV, before a script that the farm follows. It tells the runner of each command
# that is about to start and of how the previous one ended. See tracing.py for the other end.

__farm_folder=$FARM_TRACE __farm_shell=$$ __farm_previous= __farm_jobs= __farm_last_job= __farm_count=0
# A nested script is named after the command that runs it.
__farm_script=${FARM_TRACE_CALLER:-top}

__farm_restore_variables() {
    unset BASH_ENV
    [[ -n ${FARM_BASH_ENV-} ]] && export BASH_ENV=$FARM_BASH_ENV
    unset FARM_BASH_ENV FARM_TRACE FARM_TRACE_CALLER
}

__farm_restore_variables
[[ -r ${BASH_ENV-} ]] && source "$BASH_ENV"

# Only SIGPIPE ever ends `yes`. Under the farm's pipefail, that would keep `yes | train && next` from going on.
[[ $__farm_script == top ]] && yes() { command yes "$@" || :; }

# Waits for the runner's answer, so that the runner knows exactly which output came from which command.
__farm_send() {
    local IFS=' ' answer
    printf '%s\n' "$__farm_script $*" >>"$__farm_folder/messages" && read -rt 10 answer <"$__farm_folder/answers"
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

# Only bash scripts are given the farm's variables, so that what a trainer starts for itself is never followed.
__farm_runs_bash() {
    local IFS=$' \t\n' words word line
    read -ra words <<<"${1//[\"\']/}"
    for word in "${words[@]}"; do
        case $word in
        *=* | -* | [0-9]* | env | exec | nice | nohup | setsid | stdbuf | taskset | timeout | uv | poetry | run) ;;
        bash | */bash | *\$*.sh) return 0 ;;
        */*) [[ -f $word ]] && read -rn 80 line <"$word" && [[ $line == '#!'*bash* ]]; return ;;
        *) return 1 ;;
        esac
    done
    return 1
}

# The arguments are $?, $LINENO, $PIPESTATUS and $_. Passing $_ last gives it back to the script unchanged.
__farm_trace() {
    local text=${BASH_COMMAND:0:3000} parent=$__farm_shell statuses
    [[ -n ${FARM_TRACE_CALLER-} ]] && __farm_restore_variables
    # In an exit trap, bash gives the text of this file's last command.
    [[ $text == *__farm_trace* ]] && text=exit
    # A sourced file counts as one command.
    [[ -f ${BASH_SOURCE[1]-} && ${BASH_SOURCE[1]} != "$0" ]] && return
    # A long loop of builtins must stay fast.
    if ((++__farm_count > 1000)) && [[ $1 == 0 && $__farm_previous == builtin ]] && __farm_is_builtin; then return; fi
    if [[ $__farm_count == 1 && $__farm_script != top ]]; then
        printf '%s\n%s' "${BASH_SOURCE[1]-}" "${BASH_EXECUTION_STRING-}" >"$__farm_folder/$__farm_script"
    fi
    if [[ $BASHPID != "$parent" ]]; then
        __farm_shell=$BASHPID __farm_jobs=
        # Any exit trap will do: this function runs before it, and so sees how the last command ended.
        trap : EXIT
    fi
    [[ ${!:-} != "$__farm_last_job" ]] && __farm_last_job=$! __farm_jobs+=" $!"
    printf -v statuses %s, "${@:3:$#-3}"
    __farm_send command "$BASHPID" "$parent" "$__farm_count" "$1" "${__farm_last_job:-0}" "$2" "$statuses" \
        "${text//$'\n'/$'\r'}"
    if [[ $text == *bash* || $text == */* || $text == *.sh* ]] && __farm_runs_bash "$text"; then
        export FARM_BASH_ENV=${BASH_ENV-} BASH_ENV=${BASH_SOURCE[0]} FARM_TRACE=$__farm_folder
        export FARM_TRACE_CALLER=$__farm_script-$BASHPID.$__farm_count
    fi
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
trap '{ __farm_trace "$?" "$LINENO" "${PIPESTATUS[@]}" "$_" || : "$_"; } 2>/dev/null' DEBUG

# shellcheck shell=bash
# Completion for lockstep.

# Fills in the caller's `offer`, for the operands of command $1, and `flags`. Each is one of
# compgen's actions, "words" and a list, "text", or empty for a switch.
_lockstep_describe() {
    case $1 in
    # The build puts the commands and options here.
    esac
}

_lockstep() {
    local command='' offer='' word=$2 before=$3
    local -A flags=()

    ((COMP_CWORD == 1)) || command=${COMP_WORDS[1]}
    _lockstep_describe "$command"

    # Bash makes three words of --flag=value.
    [[ $word != = ]] || word=
    [[ $before != = ]] || before=${COMP_WORDS[COMP_CWORD - 2]}

    if [[ $before == -* && ${flags[${before//_/-}]-} ]]; then
        offer=${flags[${before//_/-}]}
    elif [[ $word == -* ]]; then
        offer="words ${!flags[*]}"
    fi

    COMPREPLY=()
    case $offer in
    words*) mapfile -t COMPREPLY < <(compgen -W "${offer#words}" -- "$word") ;;
    file) compopt -o default ;;
    directory) compopt -o dirnames ;;
    esac
}

complete -F _lockstep lockstep

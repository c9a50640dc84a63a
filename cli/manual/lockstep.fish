# Completion for lockstep.

function __lockstep_is -a command
    set -l words (commandline -opc)
    test "$words[2]" = "$command"
end

complete -c lockstep -f
# The build puts the commands and options here.

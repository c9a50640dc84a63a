#compdef lockstep

local command=
local -a subcommands specs
((CURRENT == 2)) || command=$words[2]

# The build puts the commands and options here.

if [[ -n $command ]]; then
    shift words
    ((CURRENT--))
elif [[ $PREFIX != -* ]]; then
    _describe -t commands command subcommands
    return
fi
(($#specs)) && _arguments -S : $specs

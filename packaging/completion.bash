# bash-completion loads this on the first Tab. The program itself knows its flags best.
eval "$("${1:-stoker}" completion bash)"

"""Tab in zsh and fish, with the files that the packages install."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
from support.server import ROOT, STOKER
from support.surface import flags_in, help_pages
from support.terminal import Terminal

# Completes each line that is typed, and prints the matches in place of showing them.
ZSHRC = r"""
fpath=($PWD $fpath)
autoload -U compinit && compinit -u -D
compadd() {
  local -a found
  [[ ${@[1,(i)(-|--)]} == *-(O|A|D)\ * ]] || builtin compadd -O found "$@"
  offers+=($found)
  builtin compadd "$@"
}
report() { offers=(); zle complete-word; BUFFER=; print -r -- "<offers>$offers</offers>" }
zle -N report && bindkey '^I' report
unsetopt auto_list auto_menu
PS1='ready> '
"""


@pytest.fixture(scope="module", params=["zsh", "fish"])
def complete(request, tmp_path_factory):
    """What the shell offers at the end of a line."""
    shell = request.param
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    home = tmp_path_factory.mktemp(shell)
    (home / "model.gguf").touch()
    (home / "bin").mkdir()
    (home / "bin/stoker").symlink_to(STOKER.resolve())
    env = {"PATH": f"{home}/bin:{os.environ['PATH']}", "HOME": str(home), "ZDOTDIR": str(home)}
    if shell == "fish":
        shutil.copy(ROOT / "packaging/completion.fish", home / "stoker.fish")

        def ask_fish(line):
            script = f"set fish_complete_path $PWD; complete -C {shlex.quote('stoker ' + line)}"
            listed = subprocess.check_output(["fish", "-c", script], cwd=home, env=env, text=True)
            return {row.partition("\t")[0].rpartition("=")[2] for row in listed.splitlines()}

        yield ask_fish
        return
    shutil.copy(ROOT / "packaging/completion.zsh", home / "_stoker")
    (home / ".zshrc").write_text(ZSHRC)
    with Terminal("zsh", "--no-globalrcs", env=env, cwd=home) as terminal:
        terminal.read_until("ready> ")

        def ask_zsh(line):
            terminal.type(f"stoker {line}\t")
            return set(re.search("<offers>(.*)</offers>", terminal.read_until("</offers>"))[1].split())

        yield ask_zsh


def test_the_offers_are_exactly_the_flags_in_each_help(complete):
    for command, page in help_pages():
        expected = {flag for flag in flags_in(page) if flag.startswith("--")}
        assert complete(" ".join([*command, "--"])) == expected


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("se", {"serve"}),
        ("bench c", {"compare"}),
        ("cache ", {"list", "clear"}),
        ("cache list cl", set()),
        ("serve mod", {"model.gguf"}),
        ("serve m --chat-template mod", {"model.gguf"}),
        ("serve m --kv-cache-dtype ", {"auto", "q8", "q4"}),
        ("serve m --load-mode=m", {"mmap", "mlock"}),
        ("tune m --goal c", {"chat", "capacity"}),
        ("serve m --port mod", set()),
        ("guard -- llama-server --", set()),
    ],
)
def test_subcommands_choices_and_files_are_offered(complete, line, offers):
    assert complete(line) == offers

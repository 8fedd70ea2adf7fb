"""Real git repositories for tests to submit from."""

import os
import subprocess


def git(folder, *args):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    settings = ("user.name=Test", "user.email=test@example.com", "protocol.file.allow=always")
    command = ["git", *(word for each in settings for word in ("-c", each)), *map(str, args)]
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True).stdout


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def committed(folder, files):
    """A repository that tracks all that is in the folder, ignored or not."""
    write(folder, files)
    git(folder, "init", "-q")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-qm", "Start")
    return folder

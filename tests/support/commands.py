"""Running dtrain's commands: in this process, as a program, or under a launcher."""

import importlib.util
import os
import subprocess
import sys

import pytest

import dtrain as dt


def ctl(*words):
    """Run `dtrain ctl` in this process, and return its exit status."""
    from dtrain.cli.program import main

    return main(["ctl", *map(str, words)])


def exit_status(estimator, *words):
    """Run `dt.main` in this process."""
    try:
        dt.main(estimator, [str(word) for word in words])
    except SystemExit as exit_:
        return exit_.code


def start(script, *words, **options):
    """Run a program, with its output in one pipe."""
    environment = os.environ | options.pop("env", {})
    command = [sys.executable, str(script), *map(str, words)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def launcher(name, size, *options):
    """The words that go before a Python program to start it so many times on this host. Without a name, once."""
    if name == "horovodrun" and not importlib.util.find_spec("horovod"):
        pytest.skip("Horovod is missing: dtrain install-horovod")
    words = {
        "": "",
        "horovodrun": f"-m horovod.runner.launch --gloo -np {size} -H localhost:{size}",
        "torchrun": f"-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={size}",
    }[name]
    return [sys.executable, *words.split(), *options, *[sys.executable] * (name == "horovodrun")]

"""The address at which a run listens."""

import socket

import pytest
from support.commands import exit_status
from support.estimators import Noisy

import dtrain as dt

pytestmark = pytest.mark.quick


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert exit_status(Noisy, "--model_dir=run", "--port", taken.getsockname()[1]) == 2
    assert "port" in capsys.readouterr().err
    assert dt.train(Noisy, model_dir="run").state == "finished"

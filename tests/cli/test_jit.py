import os
import subprocess
import sys

import pytest

PROGRAM = (
    "import os, sys; from haltwire.cli.jit import restart_with_jit; restart_with_jit(); "
    "print(os.getpid(), sys._jit.is_enabled(), sys.prefix, sys.argv[1:])"
)


@pytest.mark.parametrize(
    ("variables", "expected_is_enabled"),
    [({}, sys.version_info >= (3, 15) and sys._jit.is_available()), ({"PYTHON_JIT": "0"}, False)],
)
def test_restart_with_jit_keeps_the_process_and_arguments_and_obeys_the_variable(variables, expected_is_enabled):
    env = {name: value for name, value in os.environ.items() if name != "PYTHON_JIT"} | variables
    process = subprocess.Popen([sys.executable, "-c", PROGRAM, "a b"], env=env, stdout=subprocess.PIPE, text=True)
    assert process.communicate()[0] == f"{process.pid} {expected_is_enabled} {sys.prefix} ['a b']\n"

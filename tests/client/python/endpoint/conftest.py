import pytest

from support.gateway import ServeCommand


@pytest.fixture
def serve(tmp_path):
    """Starts `python -m kernelwire serve`, and ends what is left of it after the test."""
    commands = []

    def start(*arguments, **environment):
        commands.append(ServeCommand(tmp_path, *arguments, **environment))
        return commands[-1]

    yield start
    for command in commands:
        command.stop()

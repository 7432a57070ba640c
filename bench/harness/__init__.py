"""How the suites run, time and check a case, in this process or through a server."""

from cli_fixtures import cli, home, job_file, scheduler, spawn  # noqa: F401

from dsource.cli.main import run

run()

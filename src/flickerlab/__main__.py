from flickerlab.cli.app import run

run()

"""The `coordinator` command."""

from fedloc.terminal import run_command


def main() -> None:
    from fedloc_coordinator.cli import coordinator

    run_command(lambda: coordinator(prog_name="coordinator"))


if __name__ == "__main__":
    main()

"""The `edge-client` command."""

from fedloc.terminal import run_command


def main() -> None:
    from fedloc_edge.cli import edge_client

    run_command(lambda: edge_client(prog_name="edge-client"))


if __name__ == "__main__":
    main()

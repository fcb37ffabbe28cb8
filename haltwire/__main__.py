"""Entry point of the `haltwire` command. `hook` and `exec` do not load `cli`, which `haltwire-client` does not have."""

import sys


def main() -> int:
    match sys.argv[1:]:
        case ["hook", "claude-code" | "codex" as agent_name, *options] if options in ([], ["--fail-closed"]):
            from haltwire.client.integrations.hook import run_hook

            return run_hook(agent_name, fail_closed=bool(options))  # without argparse, which is slow to import
        case ["hook" | "exec", *_]:
            pass
        case _:
            from importlib.util import find_spec

            if find_spec("haltwire.cli"):
                return _run_cli()

    from haltwire.client.integrations.arguments import dispatch_command

    return dispatch_command(sys.argv[1:])


def _run_cli() -> int:
    import gc

    from haltwire.cli.jit import restart_with_jit

    if sys.argv[1:2] == ["run"]:
        restart_with_jit()
    gc.set_threshold(100_000)  # imports, events and tasks leave no cyclic garbage, so frequent collection frees nothing
    from haltwire.cli import main as cli

    exit_code = cli.main()
    gc.freeze()  # skips the full collection at interpreter exit
    return exit_code


if __name__ == "__main__":
    raise SystemExit(main())

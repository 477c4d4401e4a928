"""The `edge-client survey` group."""

import click


class _SurveyGroup(click.Group):
    """Imports its commands on first use, so that they do not slow a cold `edge-client locate`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._load_commands()
        return super().list_commands(ctx)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        self._load_commands()
        return super().get_command(ctx, cmd_name)

    def _load_commands(self) -> None:
        from fedloc_edge.cli.survey_files import export, import_survey
        from fedloc_edge.cli.survey_management import confirm, edit, list_surveys, remove, rename
        from fedloc_edge.cli.survey_recording import add

        for command in (add, import_survey, export, list_surveys, rename, edit, confirm, remove):
            self.add_command(command)


@click.group(cls=_SurveyGroup)
def survey() -> None:
    """Collect and manage this device's labelled scans."""

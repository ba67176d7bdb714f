"""Render the command reference from the management commands while the site is built."""

import inspect

import django
from django.conf import settings
from django.core.management import get_commands, load_command_class

#: Every Django command accepts these, so the reference omits them.
COMMON_FLAGS = {
    "--force-color",
    "--help",
    "--no-color",
    "--pythonpath",
    "--settings",
    "--show-locals",
    "--skip-checks",
    "--traceback",
    "--verbosity",
    "--version",
}


def define_env(env):
    """Register the macros. Zensical calls this function by name."""
    env.macro(render_commands)


def render_commands():
    """Return a Markdown section for each command and subcommand of django_ray."""
    if not settings.configured:
        settings.configure(INSTALLED_APPS=["django_ray"])
    django.setup()
    sections = []
    for name in sorted(name for name, app in get_commands().items() if app == "django_ray"):
        command = load_command_class("django_ray", name)
        if hasattr(command, "command_tree"):
            sections += render_typer_command(command.command_tree, [name])
        else:
            sections.append(render_argparse_command(command, name))
    return "\n\n".join(sections)


def render_typer_command(node, path):
    """Yield the section of `node`, unless it only groups subcommands, and those below it."""
    command = node.click_command
    if len(path) == 1 or not node.children:
        rows = [
            describe_typer_parameter(parameter)
            for parameter in command.params
            if not (COMMON_FLAGS.intersection(parameter.opts) or parameter.hidden)
        ]
        yield render_section(path, command.help, rows)
    for name, child in node.children.items():
        yield from render_typer_command(child, [*path, name])


def describe_typer_parameter(parameter):
    """Return the names, default and help text of an option or argument."""
    if parameter.param_type_name == "argument":
        names = [parameter.metavar or parameter.name.upper()]
    else:
        names = [*parameter.opts, *parameter.secondary_opts]
        if not parameter.is_flag:
            choices = "/".join(getattr(parameter.type, "choices", ()))
            names[-1] += f" {parameter.metavar or choices or parameter.name.upper()}"
    default = "required" if parameter.required else format_default(parameter.default)
    return names, default, parameter.help


def render_argparse_command(command, name):
    """Return the section of a command that Typer does not parse."""
    rows = []
    for action in command.create_parser("manage.py", name)._actions:
        if not COMMON_FLAGS.intersection(action.option_strings):
            names = list(action.option_strings)
            if action.nargs != 0:
                value = action.metavar or action.dest.upper()
                suffixes = {"?": f" [{value}]", "+": f" {value}..."}
                names[-1] += suffixes.get(action.nargs, f" {value}")
            rows.append((names, format_default(action.default), action.help))
    return render_section([name], command.help, rows)


def format_default(default):
    return "" if default is None or default is False or default == "" else f"`{default}`"


def render_section(path, description, rows):
    """Return a heading, the description and a table of (names, default, help text) rows."""
    level = "##" if len(path) == 1 else "###"
    lines = [f"{level} {' '.join(path[1:] or path)}", "", inspect.cleandoc(str(description or ""))]
    if rows:
        lines += ["", "| Parameter | Default | Description |", "|---|---|---|"]
    for names, default, help_text in rows:
        cells = [", ".join(f"`{name}`" for name in names), default, help_text or ""]
        lines.append("| " + " | ".join(" ".join(str(cell).split()) for cell in cells) + " |")
    return "\n".join(lines)

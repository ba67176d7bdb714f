"""The subcommands of `manage.py django_ray`. Each parses, calls `operations`, and prints."""

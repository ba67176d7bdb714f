"""The worker process: its claim loop, heartbeat, recovery, periodic jobs and shutdown."""

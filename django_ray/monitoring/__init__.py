"""Read models for operators: rollups, queue statistics, search, the audit log and SQL views."""

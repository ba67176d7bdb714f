"""Each task starts as it would in a new management command, whatever ran before it.

`context` isolates context variables, `sessions` and `pool` database connections, `process_state`
global state, and `threads` what a task leaves running. `ExecutionEnvironment` applies them.
"""

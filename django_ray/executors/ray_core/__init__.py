"""The executor that runs tasks on long-lived Ray actors.

    worker --socket-- driver --Ray-- supervisor --pipes-- runner

The driver is a child process of the worker. It holds the connection to Ray, whose C++ code can
terminate the process. Each Ray node has one supervisor, which monitors that node's runners from
a separate process.
"""

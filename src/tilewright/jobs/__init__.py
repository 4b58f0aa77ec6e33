"""Running compilers so that Ctrl-C, a time limit or a fork never has to wait long, and never leaves a hang behind.

`tasks` stops Python code in a thread, and `workers` stops native code in a process. `deadline` chooses between them.
`forking` keeps a child from inheriting work that is half done.
"""

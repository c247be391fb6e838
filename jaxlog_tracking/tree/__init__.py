"""Marks values in pytrees, names them, and carries pytrees into traced code.

- `log` has `Log`, the node that marks values, and the kinds of it that the package makes.
- `walk` finds each value in a tree, and describes its place and options as a `Site`.
- `keys` turns paths into keys, and `libraries` knows how other libraries' nodes are named.
- `helpers` has the public functions over the logs in a tree, such as `named_logs`.
- `boundary` decides which leaves are traced and which stay static.
"""

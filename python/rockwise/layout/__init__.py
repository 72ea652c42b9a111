"""Transform maps: all of Rockwise's index arithmetic, in plain Python.

A map takes the *upper* coordinates of a view to the *lower* coordinates of what it views. Maps stack, top first.
This stack gives each of 64 threads 8 neighbours from one row of a 16 x 32 tile:

    >>> from rockwise.layout.builders import TopDownBuilder
    >>> from rockwise.layout.maps import locate
    >>> stack = (
    ...     TopDownBuilder(thread=64, element=8)
    ...     .merge("thread", row=16, chunk=4).below()
    ...     .unmerge("column", "chunk", "element").below()
    ...     .unmerge("offset", "row", "column").build()
    ... )
    >>> locate(stack, [5, 3]).coordinates
    (43,)

Coordinates may be symbolic. Ranges then simplify the result, and here no division is left:

    >>> from rockwise.layout.expr import variable
    >>> locate(stack, [variable("thread", below=64), variable("element", below=8)]).coordinates
    (element + 8 * thread,)
"""

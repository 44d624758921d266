"""The generated kernel of a pair program.

The axis along the lanes is chosen by estimated time. It is mostly that of the kept points, so the
swept ones are broadcast and no sum crosses lanes. A costly value that another inner loop would
repeat, such as a layer of a small network, waits in a *table* in scratch memory.
"""

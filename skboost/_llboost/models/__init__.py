"""All that is known about other libraries' models.

``wrappers`` finds the last step inside Pipelines and the like. Each library has one
file, which reads a model's objective and columns, and writes added trees into it.
``libraries`` picks that file. None of them imports its library.
"""

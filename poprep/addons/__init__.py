"""What public programs build from C++, which needs the Poplar SDK.

`ops` defines their ops in Python. `cpp_modules` keeps cppimport from compiling them, and `bindings` fills the modules
that it gives instead. `library` stands in for a library that is loaded by its path, and `initialisers` adapts
popxl-addons' variables. Every program imports this package, so it loads none of those by itself.
"""

// For build systems that go by the suffix, in a project with no C compiler.
#include "moneq_glue.c"

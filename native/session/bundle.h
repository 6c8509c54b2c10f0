/* A node's bundle, on its way through the node's lowest rank. moneq/store/bundle.py has the format. */
#ifndef MONEQ_BUNDLE_H
#define MONEQ_BUNDLE_H

#include "api/core.h"

typedef struct {
    int file;      /* The agent's, which costs the rank no memory and outlives the agent. */
    record notice; /* With no file: that the node is lost. */
    int64_t size;
} bundle;

void bundle_of_loss(bundle *own, const record *identity);
void bundle_read(const bundle *own, int64_t offset, char *piece, size_t size);
/* Saves it among the `parts` of the `run`, and adds a `problem` that says what to do next. */
void bundle_save(const bundle *own, const record *run, int node, record *outcome);
void bundle_clear(bundle *own);

/* With its parents. One that another user has planted is refused. Returns 0 or an errno. */
int make_private_folder(const char *path);

#endif

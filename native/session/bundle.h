/* A node's bundle on its way through its lowest rank. moneq/store/bundle.py has the format. */
#ifndef MONEQ_BUNDLE_H
#define MONEQ_BUNDLE_H

#include "api/core.h"

/* From a folder and a node's number, as in moneq/store/staging.py. */
#define BUNDLE_PATH "%s/node-%d.bundle"

typedef struct {
    int file;           /* The agent's, which costs the rank no memory and outlives the agent. */
    record lost_record; /* With no file, this says that the node is lost. */
    int64_t size;
} bundle;

/* Makes the lost-node record that stands in for a node's bundle. */
void bundle_of_lost_node(bundle *own, const record *node_info);
void bundle_read(const bundle *own, int64_t offset, char *piece, size_t size);
/* Saves it in the run's staging folder, and adds a `problem` that says what to do next. */
void bundle_save(const bundle *own, const record *run_info, int node, record *outcome);
void bundle_clear(bundle *own);

/* Makes a folder and its parents, but refuses one of another user's. Returns 0 or an errno. */
int make_private_folder(const char *path);

#endif

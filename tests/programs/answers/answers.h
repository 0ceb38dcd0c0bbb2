/* `answers DEVICE ADDRESS` makes unusual calls and prints the outcome of each as "question: answer". The same
 * program runs on Linux in a guest and on a rootless node, so no answer may hold a number that is the node's own. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEED(ok) ((ok) ? (void)0 : (fprintf(stderr, "%s:%d: %s: %m\n", __FILE__, __LINE__, #ok), exit(1)))
/* For a call that returns 0, or else an errno or -1. */
#define ASK(question, call) (errno = 0, answer(question, call))
/* For a call that returns an object or NULL. */
#define ASK_FOR(question, call) ASK(question, (call) ? 0 : -1)

enum { PATIENCE_MS = 30000 };

void answer(const char *question, int result);
void ask_verbs(struct ibv_device *device);
void ask_methods(struct ibv_device *device);
void ask_rdma_cm(const char *own_address);
void ask_older_commands(const char *own_address);

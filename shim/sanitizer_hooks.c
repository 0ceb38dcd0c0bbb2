/* Under --sanitize, hooks the functions by which a program frees memory and waits for events.
 *
 * Wrappers would slow every program down, so we overwrite the callers' pointers instead (see imports.c). */
#include "shim.h"
#include "memory.h"
#include "notes.h"

#include <malloc.h>
#include <poll.h>
#include <sys/epoll.h>

enum { FREE, REALLOC, FIRST_WAIT, GET_CQ_EVENT = FIRST_WAIT, POLL, EPOLL_WAIT, HOOKS };
static struct import_hook hooks[HOOKS];
#define ORIGINAL(index, function) ((typeof(&function))hooks[index].original)

/* The allocator keeps most memory that is freed, so memory.c never hears of that. */
static void note_free(void *memory)
{
	struct note note = { .address = (uintptr_t)memory, .length = malloc_usable_size(memory) };
	struct thread_state saved;

	if (!may_be_pinned((struct page_range){ note.address, note.address + note.length }))
		return;
	add_frames(&note);
	if (lock_process_socket(&saved)) {
		send_process_note(REQUEST_AWAITED_NOTE, NOTE_FREES, &note);
		unlock_process_socket(&saved);
	}
}

static void our_free(void *memory)
{
	if (memory)
		note_free(memory);
	ORIGINAL(FREE, free)(memory);
}

static void *our_realloc(void *memory, size_t size)
{
	if (memory)
		note_free(memory);
	return ORIGINAL(REALLOC, realloc)(memory, size);
}

static int our_get_cq_event(void *channel, void *cq, void *cq_context)
{
	for_each_verbs_device(note_sleep);
	return ORIGINAL(GET_CQ_EVENT, our_get_cq_event)(channel, cq, cq_context);
}

static int our_poll(struct pollfd *fds, nfds_t count, int timeout)
{
	if (timeout)
		for_each_verbs_device(note_sleep);
	return ORIGINAL(POLL, poll)(fds, count, timeout);
}

static int our_epoll_wait(int epoll, struct epoll_event *events, int count, int timeout)
{
	if (timeout)
		for_each_verbs_device(note_sleep);
	return ORIGINAL(EPOLL_WAIT, epoll_wait)(epoll, events, count, timeout);
}

static struct import_hook hooks[HOOKS] = {
	[FREE] = { NULL, "free", our_free, NULL },
	[REALLOC] = { NULL, "realloc", our_realloc, NULL },
	[GET_CQ_EVENT] = { NULL, "ibv_get_cq_event", our_get_cq_event, NULL },
	[POLL] = { NULL, "poll", our_poll, NULL },
	[EPOLL_WAIT] = { NULL, "epoll_wait", our_epoll_wait, NULL },
};

static void *library_of(const char *function)
{
	Dl_info found = { 0 };

	dladdr(dlsym(RTLD_DEFAULT, function), &found);
	return found.dli_fbase;
}

/* A program may bring an allocator without malloc_usable_size. libc's would then misread its blocks. */
void hook_for_sanitizer(void)
{
	const bool knows_sizes = library_of("free") == library_of("malloc_usable_size");

	for (int index = knows_sizes ? FREE : FIRST_WAIT; index < HOOKS; index++)
		hook_import(&hooks[index]);
}

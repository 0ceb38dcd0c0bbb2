/* Tells the sanitizer where a program calls verbs, and when it begins to wait for their outcome.
 *
 * The sanitizer holds work back until the program waits for it. It shows that in two words of the doorbell area, so that
 * a program which polls sends a note only when that has an effect. */
#include "shim.h"
#include "doorbell.h"
#include "hooks.h"
#include "notes.h"

#include <execinfo.h>
#include <sched.h>

_Atomic bool is_sanitizing;

enum { BUFFERS_IN_A_NOTE = (MAILBOX_ROOM - sizeof(struct note)) / sizeof(struct ibv_sge), MAX_YIELDS = 400 };

/* ibv_query_qp fills in two structures. We read only the capacity, and give both more room than they need. */
enum { QP_CAP = 1 << 19, ATTRIBUTE_WORDS = 32 };
struct ibv_qp_init_attr {
	void *qp_context, *send_cq, *recv_cq, *srq;
	uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
	uint64_t rest[ATTRIBUTE_WORDS];
};

/* This takes a lock of the loader, which may free memory under it. So do not hold the socket of the process. */
void add_frames(struct note *note)
{
	const int saved = errno;

	note->loads = count_loads();
	backtrace(note->frames, COUNT(note->frames));
	errno = saved;
}

/* softhca/sanitizer/mailbox.py explains the mailbox. Returns an errno. */
static int use_mailbox(struct device *device, enum note_kind kind, const void *note, size_t size)
{
	struct mailbox *mailbox = &device->doorbells->mailbox;
	int fds[MAX_DESCRIPTORS], error = 0;
	uint32_t number;

	mailbox->kind = kind;
	mailbox->length = size;
	memcpy(mailbox->note, note, size);
	number = ++mailbox->posted;
	for (int yields = 0; yields < MAX_YIELDS && mailbox->is_polled && mailbox->answered != number; yields++)
		sched_yield();
	if (mailbox->answered != number)
		error = exchange(device, (struct request){ REQUEST_AWAITED_NOTE, NOTE_IN_MAILBOX }, NULL, 0, fds);
	return error ? error : (int)mailbox->error;
}

/* Waits for the answer, and returns its errno. The data begins with a struct note. */
static int send_long_note(struct device *device, enum note_kind kind, void *note, size_t size)
{
	const int saved = errno, cancel_state = lock(&device->call_lock);
	const uint32_t pid = ((struct note *)note)->pid = getpid();
	int fds[MAX_DESCRIPTORS], error = use_own_socket(device);

	if (!error && device->doorbells->mailbox.pid == pid)
		error = use_mailbox(device, kind, note, size);
	else if (!error)
		error = exchange(device, (struct request){ REQUEST_AWAITED_NOTE, kind }, note, size, fds);
	unlock(&device->call_lock, cancel_state);
	errno = saved;
	return error;
}

static int send_note(struct device *device, enum note_kind kind, struct note *note)
{
	return send_long_note(device, kind, note, sizeof *note);
}

/* The caller holds the device's lock, so that no other thread's request comes between the note and its command. */
void note_command(struct device *device, uint32_t kind, const void *data, size_t size)
{
	const bool is_ioctl = kind == REQUEST_IOCTL;
	struct note note = { 0 };

	if (is_ioctl)
		memcpy(note.command, ((const struct ioctl_request *)data)->argument, sizeof note.command);
	else
		memcpy(note.command, data, size < sizeof note.command ? size : sizeof note.command);
	add_frames(&note);
	exchange(device, (struct request){ REQUEST_NOTE, is_ioctl ? NOTE_METHOD : NOTE_COMMAND }, &note, sizeof note, NULL);
}

/* A provider may grant more than it has told the daemon, so only the provider can say what a QP has. */
static void add_capacity(struct note *note, void *qp)
{
	const int saved = errno;
	void *library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
	int (*query_qp)(void *, void *, int, void *) = library ? dlsym(library, "ibv_query_qp") : NULL;
	struct ibv_qp_init_attr init = { 0 };
	uint64_t attributes[ATTRIBUTE_WORDS];

	if (query_qp && !query_qp(qp, attributes, QP_CAP, &init)) {
		note->max_send_wr = init.max_send_wr;
		note->max_inline_data = init.max_inline_data;
	}
	note->has_capacity = true;
	errno = saved;
}

/* By its answer, the daemon has copied the buffers. So it sees any change that the program makes after the post. */
void note_sends(struct device *device, void *qp, size_t refused_inline)
{
	struct note note = { .handle = ((struct ibv_qp *)qp)->handle, .length = refused_inline };

	add_frames(&note);
	if (send_note(device, NOTE_SENDS, &note) == ENODATA) {
		add_capacity(&note, qp);
		send_note(device, NOTE_SENDS, &note);
	}
}

void note_receives(struct device *device, const struct ibv_recv_wr *list)
{
	struct {
		struct note note;
		struct ibv_sge buffers[BUFFERS_IN_A_NOTE];
	} message;
	size_t count = 0;

	message.note = (struct note){ 0 };
	add_frames(&message.note);
	for (; list; list = list->next) {
		for (int index = 0; index < list->num_sge; index++) {
			if (count == BUFFERS_IN_A_NOTE) {
				send_long_note(device, NOTE_RECEIVES, &message, sizeof message);
				count = 0;
			}
			message.buffers[count++] = list->sg_list[index];
		}
	}
	if (count)
		send_long_note(device, NOTE_RECEIVES, &message, sizeof message.note + count * sizeof *message.buffers);
}

/* A child that has only inherited the device has posted nothing, and making a connection here could deadlock. */
static void note_wait(struct device *device, enum note_kind kind, uint32_t cq_bits)
{
	if (device->connected_by == getpid())
		send_note(device, kind, &(struct note){ .handle = cq_bits });
}

/* This very poll will find what was held back. */
void note_poll(struct device *device, uint32_t cq_bits)
{
	if (device->doorbells->holds_receives & cq_bits)
		note_wait(device, NOTE_POLLS, cq_bits);
}

void note_empty_poll(struct device *device)
{
	if (device->doorbells->holds_sends && atomic_exchange(&device->doorbells->holds_sends, 0))
		note_wait(device, NOTE_FOUND_NOTHING, 0);
}

void note_sleep(struct device *device)
{
	if (device->doorbells->holds_sends || device->doorbells->holds_receives)
		note_wait(device, NOTE_SLEEPS, 0);
}

void note_close(struct device *device)
{
	if (device->doorbells)
		note_wait(device, NOTE_CLOSES, 0);
}

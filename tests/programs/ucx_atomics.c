/* UCX's atomic operations, with every result checked. Usage: ucx_atomics origin|target FOLDER [sleep]
 *
 * Each side applies every operation to a word of 4 bytes and to one of 8 in its peer's memory, and also to a copy of its
 * own. Each fetched value must match the copy. At the end, so must the memory, with the bytes around the words. */
#include "ucx_peers.h"

enum { ROUNDS = 4 };
#define PATTERN 0x9e3779b97f4a7c15

static struct window {
	uint32_t before, narrow;
	uint64_t wide, after;
} window = { 1, 2, 3, 4 }, copy = { 1, 2, 3, 4 }, *remote;

static uint64_t result_of(ucp_atomic_op_t operation, uint64_t old, uint64_t operand, uint64_t swap)
{
	switch (operation) {
	case UCP_ATOMIC_OP_ADD:
		return old + operand;
	case UCP_ATOMIC_OP_SWAP:
		return operand;
	case UCP_ATOMIC_OP_CSWAP:
		return old == operand ? swap : old;
	case UCP_ATOMIC_OP_AND:
		return old & operand;
	case UCP_ATOMIC_OP_OR:
		return old | operand;
	default:
		return old ^ operand;
	}
}

/* `word` is in the copy. In odd rounds, a comparison matches. The operands' low bytes come first in memory. */
static void apply(ucp_atomic_op_t operation, void *word, size_t size, int round)
{
	static uint64_t noise;
	uint64_t old = 0, operand = 0, swap = 0, reply, expected;
	const ucp_request_param_t fetching = {
		.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
		.datatype = ucp_dt_make_contig(size),
		.reply_buffer = &reply,
	};
	const uintptr_t address = (uintptr_t)remote + ((char *)word - (char *)&copy);

	memcpy(&old, word, size);
	noise += PATTERN;
	memcpy(&operand, operation == UCP_ATOMIC_OP_CSWAP && round % 2 ? &old : &noise, size);
	noise += PATTERN;
	memcpy(&swap, &noise, size);
	reply = swap;
	CHECK(await(ucp_atomic_op_nbx(endpoint, operation, &operand, 1, address, key, &fetching)));
	assert(reply == old);
	expected = result_of(operation, old, operand, swap);
	memcpy(word, &expected, size);
}

int main(int count, char **words)
{
	const int is_origin = !strcmp(words[1], "origin");
	int checked = 0;

	sleeps = count > 3;
	alarm(PATIENCE_SECONDS);
	assert(!chdir(words[2]));
	remote = share_window(UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64, is_origin, &window, sizeof window);
	for (int round = 0; round < ROUNDS; round++)
		for (ucp_atomic_op_t operation = 0; operation < UCP_ATOMIC_OP_LAST; operation++, checked += 2) {
			apply(operation, &copy.narrow, sizeof copy.narrow, round);
			apply(operation, &copy.wide, sizeof copy.wide, round);
		}
	CHECK(await(ucp_worker_flush_nbx(worker, &plain)));
	exchange(is_origin ? "origin done" : "target done", is_origin ? "target done" : "origin done");
	assert(!memcmp(&window, &copy, sizeof window)); /* Both sides have done the same. */
	printf("verified %d atomics with UCX %s\n", checked, ucp_get_version_string());
	return 0;
}

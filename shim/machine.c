/* The code that depends on the processor: it makes a system call, detects valgrind, and writes a jump at the start of a
 * function. */
#include "shim.h"
#include "memory.h"

/* valgrind takes certain instructions that do nothing as a request, and answers in a register. */
enum { RUNNING_ON_VALGRIND = 0x1001 };

#if defined(__x86_64__)

bool is_under_valgrind(void)
{
	const unsigned long request[MAX_ARGUMENTS] = { RUNNING_ON_VALGRIND };
	unsigned long answer = 0;

	__asm__ volatile("rolq $3, %%rdi; rolq $13, %%rdi; rolq $61, %%rdi; rolq $51, %%rdi; xchgq %%rbx, %%rbx"
			 : "+d"(answer) : "a"(request) : "cc", "memory");
	return answer;
}

long raw_syscall(const struct call *call)
{
	const unsigned long *a = call->arguments;
	register unsigned long fourth __asm__("r10") = a[3], fifth __asm__("r8") = a[4], sixth __asm__("r9") = a[5];
	long outcome = call->number;

	__asm__ volatile("syscall" : "+a"(outcome) : "D"(a[0]), "S"(a[1]), "d"(a[2]), "r"(fourth), "r"(fifth), "r"(sixth)
			 : "rcx", "r11", "memory");
	return outcome;
}

enum { JMP = 0xe9, JMP_SIZE = 5, OFFSET_SHIFT = 8 };
static const char LANDING_PAD[] = "\xf3\x0f\x1e\xfa"; /* endbr64 */
typedef uint64_t __attribute__((aligned(1), may_alias)) code_word;

/* Returns whether another library or a debugger has patched this code. It would then begin with jmp in one of three
 * forms, with a load of the target into rax or r11, or with a breakpoint. */
static bool is_jump(const char *code)
{
	static const char *const starts[] = { "\xe9", "\xeb", "\xff\x25", "\x48\xb8", "\x49\xbb", "\xcc" };

	for (size_t index = 0; index < COUNT(starts); index++)
		if (!strncmp(code, starts[index], strlen(starts[index])))
			return true;
	return false;
}

static char *target_of_short_jump(char *code)
{
	int32_t offset;

	memcpy(&offset, code + 1, sizeof offset);
	return (uint8_t)*code == JMP ? code + JMP_SIZE + offset : NULL;
}

static bool encode_jump(const char *code, const char *target, code_word *jump)
{
	const long offset = target - (code + JMP_SIZE);

	memcpy(jump, code, sizeof *jump);
	*jump = (*jump & ~0ULL << JMP_SIZE * CHAR_BIT) | (uint64_t)(uint32_t)offset << OFFSET_SHIFT | JMP;
	return offset == (int32_t)offset;
}

#elif defined(__aarch64__)

bool is_under_valgrind(void)
{
	const unsigned long request[MAX_ARGUMENTS] = { RUNNING_ON_VALGRIND };
	register unsigned long answer __asm__("x3") = 0, address __asm__("x4") = (uintptr_t)request;

	__asm__ volatile("ror x12, x12, 3; ror x12, x12, 13; ror x12, x12, 51; ror x12, x12, 61; orr x10, x10, x10"
			 : "+r"(answer) : "r"(address) : "memory");
	return answer;
}

long raw_syscall(const struct call *call)
{
	const unsigned long *a = call->arguments;
	register long number __asm__("x8") = call->number, outcome __asm__("x0") = a[0];
	register unsigned long second __asm__("x1") = a[1], third __asm__("x2") = a[2], fourth __asm__("x3") = a[3];
	register unsigned long fifth __asm__("x4") = a[4], sixth __asm__("x5") = a[5];

	__asm__ volatile("svc 0" : "+r"(outcome) : "r"(number), "r"(second), "r"(third), "r"(fourth), "r"(fifth), "r"(sixth)
			 : "memory");
	return outcome;
}

static const uint32_t B = 0x14000000, B_OFFSET = 0x03ffffff, BR = 0xd61f0000, BR_REGISTER = 0x3e0;
enum { LONGEST_JUMP = 6 }; /* This counts instructions. Other libraries load the target into a register first. */
static const char LANDING_PAD[] = "\x5f\x24\x03\xd5"; /* bti c */
typedef uint32_t __attribute__((may_alias)) code_word;

static bool is_jump(const char *code)
{
	const code_word *instructions = (const code_word *)code;

	for (int index = 0; index < LONGEST_JUMP; index++)
		if ((instructions[index] & ~BR_REGISTER) == BR)
			return true;
	return (instructions[0] & ~B_OFFSET) == B;
}

static char *target_of_short_jump(char *code)
{
	const code_word instruction = *(code_word *)code;
	const long offset = (long)(instruction & B_OFFSET) - (instruction & (B_OFFSET / 2 + 1) ? B_OFFSET + 1L : 0);

	return (instruction & ~B_OFFSET) == B ? code + offset * (long)sizeof instruction : NULL;
}

static bool encode_jump(const char *code, const char *target, code_word *jump)
{
	const long offset = (target - code) / (long)sizeof *jump;

	*jump = B | (offset & B_OFFSET);
	return labs(offset) <= B_OFFSET / 2;
}

#else /* On other processors we cannot divert libc's functions, and only userfaultfd tells of unmapped memory. */

long raw_syscall(const struct call *call)
{
	const unsigned long *a = call->arguments;
	const long outcome = LIBC(syscall)(call->number, a[0], a[1], a[2], a[3], a[4], a[5]);

	return outcome == -1 ? -errno : outcome;
}

bool is_under_valgrind(void)
{
	return false;
}

static const char LANDING_PAD[] = "";
typedef uint32_t code_word;
#define is_jump(code) false
#define target_of_short_jump(code) ((void)(code), NULL)
#define encode_jump(code, target, jump) ((void)(target), false)

#endif

static char *first_instruction(void *function)
{
	const size_t pad = strlen(LANDING_PAD);

	return (char *)function + (strncmp(function, LANDING_PAD, pad) ? 0 : pad);
}

static bool write_jump(char *code, void *replacement)
{
	const uintptr_t page = (uintptr_t)code & -getpagesize(), length = (uintptr_t)code + sizeof(code_word) - page;
	code_word jump;

	if (!encode_jump(code, replacement, &jump) ||
	    raw_syscall(CALL(SYS_mprotect, page, length, PROT_READ | PROT_WRITE | PROT_EXEC)))
		return false;
	/* We write the jump in one store, since other threads may be calling the function. */
	*(volatile code_word *)code = jump;
	__builtin___clear_cache(code, code + sizeof jump);
	raw_syscall(CALL(SYS_mprotect, page, length, PROT_READ | PROT_EXEC));
	return true;
}

/* Makes a function jump to its replacement, unless it begins with a jump already. Returns false if its code cannot be
 * changed. */
bool divert(void *function, void *replacement)
{
	char *code = first_instruction(function);

	return is_jump(code) || write_jump(code, replacement);
}

/* Returns the target of the jump with which a function begins, if that is one that we can replace. */
void *diverted_to(void *function)
{
	return target_of_short_jump(first_instruction(function));
}

void divert_again(void *function, void *replacement)
{
	write_jump(first_instruction(function), replacement);
}

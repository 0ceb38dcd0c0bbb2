/* Hooks the calls that loaded libraries make to a function of another library.
 *
 * A library calls such a function through a slot of its global offset table (GOT), which we overwrite. Unlike a wrapper,
 * that can be limited to one library and to the programs that need it, and it also works for a library that dlopen has
 * kept out of the global scope. */
#include "shim.h"

#include <link.h>
#include <sys/mman.h>

#if defined(__x86_64__)
#define IS_IMPORT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_IMPORT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#define IS_IMPORT(type) ((void)(type), false)
#endif

enum { MAX_SLOTS = 32 };

struct import {
	void *_Atomic *slot;
	const char *path;
	bool is_read_only;
	bool may_be_unbound; /* The loader binds some slots at their first call. Until then they lead to a stub. */
};

struct search {
	const struct import_hook *hook;
	struct import found[MAX_SLOTS];
	size_t count;
	bool has_hooked_slot;
};

static const ElfW(Phdr) *segment_at(const struct dl_phdr_info *object, ElfW(Word) type, const void *address)
{
	for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
		if (segment->p_type == type && (uintptr_t)address - object->dlpi_addr - segment->p_vaddr < segment->p_memsz)
			return segment;
	return NULL;
}

static uintptr_t dynamic_value(const struct dl_phdr_info *object, ElfW(Sxword) tag)
{
	for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
		if (segment->p_type == PT_DYNAMIC)
			for (const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + segment->p_vaddr); entry->d_tag; entry++)
				if (entry->d_tag == tag)
					return entry->d_un.d_val;
	return 0;
}

/* The loader has added the object's base to these addresses, unless its dynamic section is read-only. */
static void *dynamic_address(const struct dl_phdr_info *object, ElfW(Sxword) tag)
{
	const uintptr_t value = dynamic_value(object, tag);

	return (void *)(value && value < object->dlpi_addr ? object->dlpi_addr + value : value);
}

static char *page_of(const void *address)
{
	return (char *)((uintptr_t)address & -getpagesize());
}

static void search_relocations(struct search *search, const struct dl_phdr_info *object, int table_tag, int size_tag)
{
	const ElfW(Rela) *table = dynamic_address(object, table_tag);
	const ElfW(Sym) *symbols = dynamic_address(object, DT_SYMTAB);
	const char *names = dynamic_address(object, DT_STRTAB);
	const size_t count = table ? dynamic_value(object, size_tag) / sizeof *table : 0;

	for (const ElfW(Rela) *entry = table; entry < table + count && search->count < MAX_SLOTS; entry++) {
		void *_Atomic *slot = (void *)(object->dlpi_addr + entry->r_offset);

		if (!IS_IMPORT(ELF64_R_TYPE(entry->r_info)) ||
		    strcmp(names + symbols[ELF64_R_SYM(entry->r_info)].st_name, search->hook->name))
			continue;
		if (*slot == search->hook->replacement) {
			search->has_hooked_slot = true;
			continue;
		}
		search->found[search->count++] = (struct import){
			.slot = slot,
			.path = object->dlpi_name,
			/* The loader protects a page if its last byte lies in this segment. */
			.is_read_only = segment_at(object, PT_GNU_RELRO, page_of(slot) + getpagesize() - 1),
			.may_be_unbound = segment_at(object, PT_LOAD, *slot),
		};
	}
}

static int search_object(struct dl_phdr_info *object, size_t size, void *argument)
{
	struct search *search = argument;
	const char *caller = search->hook->caller;

	(void)size;
	if (!caller || !strncmp(basename(object->dlpi_name), caller, strlen(caller))) {
		search_relocations(search, object, DT_JMPREL, DT_PLTRELSZ);
		search_relocations(search, object, DT_RELA, DT_RELASZ);
	}
	return 0;
}

/* Finds the function that a slot stands for, in the order in which the loader searches. */
static void *target_of(const struct import *import, const char *name)
{
	void *target, *library;

	if (!import->may_be_unbound)
		return *import->slot;
	/* The program's own symbol for a function that it imports may be a stub that jumps through this very slot. */
	if (!*import->path)
		return dlsym(RTLD_NEXT, name);
	if (!(target = dlsym(RTLD_DEFAULT, name)) && (library = dlopen(import->path, RTLD_LAZY | RTLD_NOLOAD))) {
		target = dlsym(library, name);
		LIBC(dlclose)(library);
	}
	return target;
}

static void overwrite(const struct import *import, void *replacement)
{
	if (import->is_read_only && mprotect(page_of(import->slot), getpagesize(), PROT_READ | PROT_WRITE))
		return;
	*import->slot = replacement;
	if (import->is_read_only)
		mprotect(page_of(import->slot), getpagesize(), PROT_READ);
}

/* Returns whether further slots may be left. */
static bool hook_some_slots(struct import_hook *hook)
{
	struct search search = { .hook = hook };
	bool has_advanced = false;

	dl_iterate_phdr(search_object, &search);
	for (const struct import *import = search.found; import < search.found + search.count; import++) {
		void *target = target_of(import, hook->name);

		if (target && (!search.has_hooked_slot || target == hook->original)) {
			hook->original = target;
			overwrite(import, hook->replacement);
			search.has_hooked_slot = true;
			has_advanced |= *import->slot == hook->replacement;
		}
	}
	return has_advanced && search.count == MAX_SLOTS;
}

/* If a process has two functions of this name, only the callers of the first are hooked. Two threads must not call this
 * at once. */
void hook_import(struct import_hook *hook)
{
	while (hook_some_slots(hook))
		continue;
}

static int note_loads(struct dl_phdr_info *object, size_t size, void *loads)
{
	(void)size;
	*(unsigned long long *)loads = object->dlpi_adds;
	return true;
}

/* Returns a number that grows whenever the process loads a library. */
unsigned long long count_loads(void)
{
	unsigned long long loads = 0;

	dl_iterate_phdr(note_loads, &loads);
	return loads;
}

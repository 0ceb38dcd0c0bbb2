/* `refuse NAME... -- COMMAND`: runs a command under a seccomp filter, as a container or an older kernel would. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static const struct refusal {
	const char *name;
	unsigned number, second_argument, error; /* a second argument of 0 stands for any */
} refusals[] = {
	{ "userfaultfd", SYS_userfaultfd, 0, EPERM },
	{ "process_vm", SYS_process_vm_readv, 0, EPERM },
	{ "process_vm", SYS_process_vm_writev, 0, EPERM },
	{ "pwrite", SYS_pwrite64, 0, EINVAL },
	{ "PROCMAP_QUERY", SYS_ioctl, 0xc0686611, ENOTTY },
};

static int install(const struct refusal *refusal)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, refusal->number, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
		BPF_JUMP(BPF_JMP | BPF_JEQ, refusal->second_argument, 0, refusal->second_argument != 0),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | refusal->error),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};

	return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	       prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ sizeof code / sizeof *code, code });
}

int main(int count, char **words)
{
	for (words++; --count && strcmp(*words, "--"); words++)
		for (size_t index = 0; index < sizeof refusals / sizeof *refusals; index++)
			if (!strcmp(*words, refusals[index].name) && install(&refusals[index]))
				return 2;
	return execvp(words[1], words + 1);
}

#include "answers.h"

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

void answer(const char *question, int result)
{
	int error = result > 0 ? result : errno;

	printf("%s: %s\n", question, !result ? "ok" : error ? strerrorname_np(error) : "refused");
}

/* A guest runs its commands as root, whom Linux would allow more. */
static void drop_capabilities(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = { 0 };

	NEED(!syscall(SYS_capset, &header, none));
}

int main(int count, char **words)
{
	struct ibv_device **device = ibv_get_device_list(NULL);

	NEED(count == 3 && device);
	while (*device && strcmp(ibv_get_device_name(*device), words[1]))
		device++;
	NEED(*device);
	setlinebuf(stdout);
	drop_capabilities();
	ask_verbs(*device);
	ask_methods(*device);
	ask_rdma_cm(words[2]);
	ask_older_commands(words[2]);
}

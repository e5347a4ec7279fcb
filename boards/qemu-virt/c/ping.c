/* A client of Linux's `rping -s -a 10.0.0.1`. It builds unchanged for Linux too. */
#include <rdma/rdma_verbs.h>

enum { PINGS = 10, LENGTH = 1000 };

int puts(const char *text);

/* rping's message, in network byte order. */
struct offer { uint64_t address; uint32_t key, length; };

static struct { struct offer mine, theirs; char sent[LENGTH], echo[LENGTH]; } memory;

/* Has the server read or write `buffer`, and waits until it has. */
static int offer(struct rdma_cm_id *id, struct ibv_mr *mr, char *buffer)
{
	struct ibv_wc sent, answered;
	memory.mine = (struct offer){
		__builtin_bswap64((uintptr_t)buffer), __builtin_bswap32(mr->rkey), __builtin_bswap32(LENGTH)
	};
	return rdma_post_recv(id, NULL, &memory.theirs, sizeof memory.theirs, mr) ||
	       rdma_post_send(id, NULL, &memory.mine, sizeof memory.mine, mr, IBV_SEND_SIGNALED) ||
	       rdma_get_send_comp(id, &sent) != 1 || sent.status != IBV_WC_SUCCESS ||
	       rdma_get_recv_comp(id, &answered) != 1 || answered.status != IBV_WC_SUCCESS;
}

static int fail(const char *why) { return puts(why), 1; }

int main(void)
{
	struct rdma_addrinfo *server, hints = { .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr sizes = { .cap = { 1, 1, 1, 1, 0 } };
	struct rdma_cm_id *id;
	if (rdma_getaddrinfo("10.0.0.1", "7174", &hints, &server))
		return fail("that is no address");
	if (rdma_create_ep(&id, server, NULL, &sizes))
		return fail("the server cannot be found");
	rdma_freeaddrinfo(server);

	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_mr *mr = ibv_reg_mr(id->pd, &memory, sizeof memory, rights);
	if (!mr || rdma_connect(id, NULL))
		return fail("cannot connect");
	for (int ping = 0; ping < PINGS; ping++) {
		/* The server sends back a string. */
		for (int i = 0; i < LENGTH - 1; i++)
			memory.sent[i] = 'A' + (ping + i) % 26;
		if (offer(id, mr, memory.sent) || offer(id, mr, memory.echo))
			return fail("a request has failed");
		if (__builtin_memcmp(memory.sent, memory.echo, LENGTH))
			return fail("the echo differs");
	}
	if (rdma_disconnect(id) || ibv_dereg_mr(mr))
		return fail("cannot disconnect");
	rdma_destroy_ep(id);
	puts("10 pings came back intact");
	return 0;
}

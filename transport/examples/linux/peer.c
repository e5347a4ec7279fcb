/*
 * A Linux peer on librdmacm and libibverbs. It connects by GID or IP address, exchanges private
 * data, and checks an RDMA read, an RDMA write and a send in each direction.
 *
 *     cc peer.c -o peer -lrdmacm -libverbs
 *     ./peer listen gid :: 7471
 *     ./peer connect gid fe80::2:c903:0:1 7471
 *
 * Both sides do the same. Each exposes a source, filled with its pattern, followed by a sink, and
 * names them in its private data. It reads the other's source, writes its own pattern into the
 * other's sink, and then sends the pattern, which also tells the other that the sink is full.
 */
#include <fcntl.h>
#include <sys/mman.h>

#include "endpoint.h"

/* Several packets at any MTU, and not a whole number of them. */
enum { LENGTH = 10000 };

/*
 * Private data, which fills the 56 bytes that a request by IP address leaves. The address, length
 * and key are big-endian, as RemoteSlice::to_bytes writes them.
 */
struct hello {
	/* By GID, Linux overwrites byte 0 with zero and may take byte 1 for an IP version. */
	uint32_t zero;
	uint64_t address;
	uint64_t length;
	uint32_t key;
	char greeting[32];
} __attribute__((packed));

struct exposed {
	uint8_t source[LENGTH], sink[LENGTH];
};

static struct {
	uint8_t read[LENGTH], received[LENGTH];
} inbox;

static uint8_t pattern(bool of_listener, size_t index)
{
	return index % 251 + (of_listener ? 2 : 1);
}

static void check(const char *operation, const uint8_t *data, bool of_listener)
{
	for (size_t i = 0; i < LENGTH; i++)
		if (data[i] != pattern(of_listener, i))
			fail("%s: byte %zu is wrong", operation, i);
	printf("%s: %d bytes correct\n", operation, LENGTH);
}

/* Ordinary memory, or the start of a file such as a PCI device's BAR. */
static struct exposed *map_exposed(const char *path)
{
	int file = path ? open(path, O_RDWR) : -1;
	if (path && file < 0)
		fail("cannot open %s: %s", path, strerror(errno));
	int flags = path ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
	void *memory = mmap(NULL, sizeof(struct exposed), PROT_READ | PROT_WRITE, flags, file, 0);
	if (memory == MAP_FAILED)
		fail("mmap: %s", strerror(errno));
	return memory;
}

static void transfer(struct rdma_cm_id *id, enum ibv_wr_opcode opcode, void *local,
		     struct ibv_mr *region, const struct hello *peer, size_t remote_offset)
{
	struct ibv_sge segment = { (uintptr_t)local, LENGTH, region->lkey };
	struct ibv_send_wr *refused, request = {
		.sg_list = &segment,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { be64toh(peer->address) + remote_offset, be32toh(peer->key) },
	};
	must(errno = ibv_post_send(id->qp, &request, &refused));
	next_success(id->send_cq);
}

int main(int count, char **words)
{
	if (count != 1 + ENDPOINT_WORDS && count != 2 + ENDPOINT_WORDS)
		fail("usage: peer " ENDPOINT_USAGE " [FILE_TO_EXPOSE]");
	struct endpoint endpoint = parse_endpoint(words + 1);
	struct exposed *exposed = map_exposed(words[1 + ENDPOINT_WORDS]);
	for (size_t i = 0; i < LENGTH; i++)
		exposed->source[i] = pattern(endpoint.listens, i);

	struct rdma_cm_id *id = open_endpoint(endpoint, IBV_QPT_RC);
	struct ibv_qp_init_attr queues = {
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	must(rdma_create_qp(id, NULL, &queues));
	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_mr *exposed_region = need(ibv_reg_mr(id->pd, exposed, sizeof *exposed, rights));
	struct ibv_mr *inbox_region =
		need(ibv_reg_mr(id->pd, &inbox, sizeof inbox, IBV_ACCESS_LOCAL_WRITE));

	/* Before connecting, so that the peer's send cannot find the queue empty. */
	struct ibv_sge segment = { (uintptr_t)inbox.received, LENGTH, inbox_region->lkey };
	struct ibv_recv_wr *refused, receive = { .sg_list = &segment, .num_sge = 1 };
	must(errno = ibv_post_recv(id->qp, &receive, &refused));

	struct hello theirs, mine = {
		.address = htobe64((uintptr_t)exposed),
		.length = htobe64(sizeof *exposed),
		.key = htobe32(exposed_region->rkey),
		.greeting = "hello from librdmacm",
	};
	establish(endpoint, id, &mine, &theirs, sizeof mine);
	print_text("greeting", theirs.greeting, sizeof theirs.greeting);

	transfer(id, IBV_WR_RDMA_READ, inbox.read, inbox_region, &theirs, 0);
	check("read", inbox.read, !endpoint.listens);
	transfer(id, IBV_WR_RDMA_WRITE, exposed->source, exposed_region, &theirs, LENGTH);
	transfer(id, IBV_WR_SEND, exposed->source, exposed_region, &theirs, 0);
	if (next_success(id->recv_cq).byte_len != LENGTH)
		fail("the message has the wrong length");
	check("send", inbox.received, !endpoint.listens);
	check("write", exposed->sink, !endpoint.listens);
	hang_up(endpoint, id);
}

/*
 * The Linux half of a bareverbs message channel (docs/channel.md), on librdmacm.
 *
 *     cc -O2 -o channel channel.c -lrdmacm -libverbs
 *     channel listen  gid|ip ADDRESS PORT    echoes one client's messages until it ends
 *     channel connect gid|ip ADDRESS PORT    sends small and large messages, and checks the echoes
 */
#include "endpoint.h"

#include <rdma/rdma_verbs.h>

enum { VERSION = 1, WINDOW = 16, SPARE = 4, SLOTS = WINDOW + SPARE, MESSAGE_SIZE = 4096 };
enum { LARGE_SIZE = 1 << 20 };
enum kind { DATA = 1, CREDIT = 2, OFFER = 3, END = 4 };

struct greeting {
	char magic[4];
	uint8_t version, reserved;
	__be16 window;
	__be32 message_size;
};

struct offer {
	__be64 address;
	__be32 key, length;
};

struct frame {
	enum kind kind;
	size_t slot, length;
};

#define MAGIC "\0\0BV"

static struct rdma_cm_id *id;
static struct ibv_mr *local, *offered;
static struct {
	char slots[SLOTS][MESSAGE_SIZE];
	char outgoing[MESSAGE_SIZE];
	char message[LARGE_SIZE];
} memory;
/* The only memory that the peer can reach, and only to read. */
static char large[LARGE_SIZE];

static struct frame unread[WINDOW];
static unsigned first_unread, unread_count, owed, unacknowledged, peer_window;
static size_t peer_message_size;

static void post_receive(size_t slot)
{
	must(rdma_post_recv(id, (void *)slot, memory.slots[slot], MESSAGE_SIZE, local));
}

/* Takes in one frame. */
static void wait_for_frame(void)
{
	struct ibv_wc wc = next_success(id->recv_cq);
	uint32_t header = wc.wc_flags & IBV_WC_WITH_IMM ? be32toh(wc.imm_data) : 0;
	unsigned kind = header >> 24, credits = header & 0xffff;

	if (kind < DATA || kind > END || credits > unacknowledged ||
	    (kind != CREDIT && unread_count + owed == WINDOW))
		fail("the peer broke the protocol");
	unacknowledged -= credits;
	if (kind == CREDIT)
		post_receive(wc.wr_id);
	else
		unread[(first_unread + unread_count++) % WINDOW] =
			(struct frame){ kind, wc.wr_id, wc.byte_len };
}

static void send_frame(enum kind kind, const void *payload, size_t length)
{
	if (kind != CREDIT) {
		while (unacknowledged == peer_window)
			wait_for_frame();
		unacknowledged++;
	}
	struct ibv_sge sge = { (uintptr_t)memory.outgoing, length, local->lkey };
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_SEND_WITH_IMM,
		.imm_data = htobe32(kind << 24 | owed),
		.sg_list = &sge,
		.num_sge = length != 0,
	};

	if (length)
		memcpy(memory.outgoing, payload, length);
	owed = 0;
	must(rdma_seterrno(ibv_post_send(id->qp, &wr, &bad)));
	next_success(id->send_cq);
}

static void send_message(const void *message, size_t length)
{
	if (length <= peer_message_size && length <= MESSAGE_SIZE) {
		send_frame(DATA, message, length);
		return;
	}
	struct offer offer = { htobe64((uintptr_t)large), htobe32(offered->rkey), htobe32(length) };

	memcpy(large, message, length);
	send_frame(OFFER, &offer, sizeof offer);
	/* The offer's credit says that the peer has read it. */
	while (unacknowledged)
		wait_for_frame();
}

/* Leaves the next message in memory.message and returns its length, or -1 at the end. */
static ssize_t receive_message(void)
{
	while (!unread_count)
		wait_for_frame();
	struct frame frame = unread[first_unread];

	if (frame.kind == END)
		return -1;
	if (frame.kind == OFFER) {
		struct offer offer;

		memcpy(&offer, memory.slots[frame.slot], sizeof offer);
		if (frame.length != sizeof offer || be32toh(offer.length) > LARGE_SIZE)
			fail("the peer's offer is malformed or over %d bytes", LARGE_SIZE);
		frame.length = be32toh(offer.length);
		if (frame.length) {
			must(rdma_post_read(id, NULL, memory.message, frame.length, local, 0,
					    be64toh(offer.address), be32toh(offer.key)));
			next_success(id->send_cq);
		}
	} else {
		memcpy(memory.message, memory.slots[frame.slot], frame.length);
	}
	post_receive(frame.slot);
	first_unread = (first_unread + 1) % WINDOW;
	unread_count--;
	if (++owed >= (WINDOW + 1) / 2 || frame.kind == OFFER)
		send_frame(CREDIT, NULL, 0);
	return frame.length;
}

static void open_channel(struct endpoint endpoint)
{
	struct ibv_qp_init_attr attr = {
		.cap = { .max_send_wr = 2, .max_recv_wr = SLOTS, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
	};
	struct greeting theirs, ours = { MAGIC, VERSION, 0, htobe16(WINDOW), htobe32(MESSAGE_SIZE) };

	id = open_endpoint(endpoint, IBV_QPT_RC);
	must(rdma_create_qp(id, NULL, &attr));
	local = need(rdma_reg_msgs(id, &memory, sizeof memory));
	offered = need(rdma_reg_read(id, large, sizeof large));
	for (size_t slot = 0; slot < SLOTS; slot++)
		post_receive(slot);
	establish(endpoint, id, &ours, &theirs, sizeof ours);
	peer_window = be16toh(theirs.window);
	peer_message_size = be32toh(theirs.message_size);
	if (memcmp(theirs.magic, MAGIC, sizeof theirs.magic) || theirs.version != VERSION ||
	    !peer_window || peer_message_size < sizeof(struct offer))
		fail("the peer does not speak version %d of the channel", VERSION);
}

static void echo(void)
{
	unsigned count = 0;

	for (ssize_t length; (length = receive_message()) >= 0; count++)
		send_message(memory.message, length);
	send_frame(END, NULL, 0);
	printf("echoed %u messages\n", count);
}

static void check_echoes(void)
{
	static const size_t lengths[] = { 0, 1, 100, MESSAGE_SIZE, MESSAGE_SIZE + 1, 100000 };
	static char sent[LARGE_SIZE];
	unsigned count;

	for (count = 0; count < 3 * WINDOW; count++) {
		size_t length = lengths[count % (sizeof lengths / sizeof *lengths)];

		for (size_t i = 0; i < length; i++)
			sent[i] = i * 7 + count;
		send_message(sent, length);
		if (receive_message() != (ssize_t)length || memcmp(sent, memory.message, length))
			fail("message %u came back changed", count);
	}
	send_frame(END, NULL, 0);
	if (receive_message() >= 0)
		fail("the peer sent a message too many");
	printf("%u messages came back whole\n", count);
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	if (argc != 1 + ENDPOINT_WORDS)
		fail("usage: channel " ENDPOINT_USAGE);
	struct endpoint endpoint = parse_endpoint(argv + 1);

	open_channel(endpoint);
	if (endpoint.listens)
		echo();
	else
		check_echoes();
	hang_up(endpoint, id);
	return 0;
}

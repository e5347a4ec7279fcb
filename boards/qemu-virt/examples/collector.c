/*
 * The Linux half of acquisition.rs: takes blocks of samples into a ring, and checks them.
 *
 *     cc collector.c -o collector -lrdmacm -libverbs
 *     ./collector listen ip 10.0.0.1 7474
 */
#include "../../../transport/examples/linux/endpoint.h"

/* A write waits for a receive, and there are fewer of those than slots: none is overwritten unread. */
enum { SAMPLES = 1024, SLOTS = 64, RECEIVES = SLOTS / 2, SLOT_BITS = 8, REPORT_EVERY = 50 };

static uint32_t ring[SLOTS][SAMPLES];

/* RemoteSlice::to_bytes. */
struct __attribute__((packed)) remote_slice {
	uint64_t address, length;
	uint32_t key;
};

static void allow_one_block(struct rdma_cm_id *id)
{
	struct ibv_recv_wr *refused, receive = { 0 };
	must(errno = ibv_post_recv(id->qp, &receive, &refused));
}

int main(int count, char **words)
{
	if (count != 1 + ENDPOINT_WORDS)
		fail("usage: collector listen ip ADDRESS PORT");
	setlinebuf(stdout);
	struct endpoint endpoint = parse_endpoint(words + 1);
	struct rdma_cm_id *id = open_endpoint(endpoint, IBV_QPT_RC);
	struct ibv_qp_init_attr queues = {
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = 1, .max_recv_wr = RECEIVES, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	must(rdma_create_qp(id, NULL, &queues));
	struct ibv_mr *region = need(ibv_reg_mr(id->pd, ring, sizeof ring,
						IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	for (int i = 0; i < RECEIVES; i++)
		allow_one_block(id);
	struct remote_slice unused, slice = { htobe64((uintptr_t)ring), htobe64(sizeof ring),
					      htobe32(region->rkey) };
	establish(endpoint, id, &slice, &unused, sizeof slice);

	for (unsigned long blocks = 1;; blocks++) {
		uint32_t label = be32toh(next_success(id->recv_cq).imm_data);
		uint32_t number = label >> SLOT_BITS, *samples = ring[label % SLOTS];
		for (uint32_t i = 0; i < SAMPLES; i++)
			if (le32toh(samples[i]) != number * SAMPLES + i)
				fail("sample %u of block %u is wrong", i, number);
		allow_one_block(id);
		if (blocks % REPORT_EVERY == 0)
			printf("%lu blocks intact, up to number %u\n", blocks, number);
	}
}

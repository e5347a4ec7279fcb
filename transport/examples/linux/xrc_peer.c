/*
 * A Linux peer for XRC: one connection that delivers to several shared receive queues.
 *
 *     cc xrc_peer.c -o xrc_peer -lrdmacm -libverbs
 *     ./xrc_peer listen gid :: 7472
 *     ./xrc_peer connect gid fe80::2:c903:0:1 7472
 *
 * The listener is the target. Its reply's private data holds four big-endian SRQ numbers: three
 * of the connection's XRC domain, then one of another domain. The initiator sends each SRQ its
 * own number, as four big-endian bytes. The first three must arrive, and the last be refused.
 */
#include <fcntl.h>

#include "endpoint.h"

enum { OWN_QUEUES = 3, FOREIGN_QUEUE = OWN_QUEUES, QUEUES };

static struct ibv_xrcd *open_domain(struct ibv_context *context)
{
	struct ibv_xrcd_init_attr attributes = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = -1,
		.oflags = O_CREAT,
	};
	return need(ibv_open_xrcd(context, &attributes));
}

/* Creates an SRQ with one receive into `slot`, and returns its number. */
static uint32_t open_queue(struct ibv_xrcd *domain, struct ibv_cq *cq, struct ibv_mr *region,
			   int slot)
{
	struct ibv_srq_init_attr_ex attributes = {
		.attr = { .max_wr = 1, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
			     IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = region->pd,
		.xrcd = domain,
		.cq = cq,
	};
	struct ibv_srq *queue = need(ibv_create_srq_ex(domain->context, &attributes));
	uint32_t number, *slots = region->addr;
	struct ibv_sge segment = { (uintptr_t)&slots[slot], sizeof *slots, region->lkey };
	struct ibv_recv_wr *refused, receive = { .wr_id = slot, .sg_list = &segment, .num_sge = 1 };
	must(errno = ibv_post_srq_recv(queue, &receive, &refused));
	must(errno = ibv_get_srq_num(queue, &number));
	return number;
}

static void be_target(struct endpoint endpoint)
{
	static uint32_t slots[QUEUES];
	struct rdma_cm_id *id = open_endpoint(endpoint, IBV_QPT_XRC_RECV);
	struct ibv_xrcd *domain = open_domain(id->verbs), *foreign = open_domain(id->verbs);
	struct ibv_cq *cq = need(ibv_create_cq(id->verbs, QUEUES, NULL, NULL, 0));
	struct ibv_mr *region = need(ibv_reg_mr(id->pd, slots, sizeof slots, IBV_ACCESS_LOCAL_WRITE));
	uint32_t numbers[QUEUES], unused[QUEUES];
	for (int i = 0; i < QUEUES; i++)
		numbers[i] = htobe32(open_queue(i == FOREIGN_QUEUE ? foreign : domain, cq, region, i));

	struct ibv_qp_init_attr_ex target = {
		.qp_type = IBV_QPT_XRC_RECV,
		.comp_mask = IBV_QP_INIT_ATTR_XRCD,
		.xrcd = domain,
	};
	must(rdma_create_qp_ex(id, &target));
	establish(endpoint, id, numbers, unused, sizeof numbers);

	for (unsigned i = 0; i < OWN_QUEUES; i++) {
		if (next_success(cq).wr_id != i || slots[i] != numbers[i])
			fail("message %u reached the wrong SRQ", i);
		printf("SRQ %#x: delivered\n", be32toh(numbers[i]));
	}
	hang_up(endpoint, id);
	struct ibv_wc completion;
	if (ibv_poll_cq(cq, 1, &completion) || slots[FOREIGN_QUEUE])
		fail("a message reached the SRQ of another domain");
	puts("foreign SRQ: untouched");
}

static void be_initiator(struct endpoint endpoint)
{
	struct rdma_cm_id *id = open_endpoint(endpoint, IBV_QPT_XRC_SEND);
	struct ibv_qp_init_attr initiator = {
		.qp_type = IBV_QPT_XRC_SEND,
		.cap = { .max_send_wr = 1, .max_send_sge = 1, .max_inline_data = sizeof(uint32_t) },
	};
	must(rdma_create_qp(id, NULL, &initiator));
	uint32_t numbers[QUEUES], nothing[QUEUES] = { 0 };
	establish(endpoint, id, nothing, numbers, sizeof numbers);

	for (int i = 0; i < QUEUES; i++) {
		struct ibv_sge segment = { .addr = (uintptr_t)&numbers[i], .length = sizeof *numbers };
		struct ibv_send_wr *refused, request = {
			.sg_list = &segment,
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
			.qp_type.xrc.remote_srqn = be32toh(numbers[i]),
		};
		must(errno = ibv_post_send(id->qp, &request, &refused));
		if (i != FOREIGN_QUEUE) {
			next_success(id->send_cq);
			printf("SRQ %#x: delivered\n", be32toh(numbers[i]));
		}
	}
	enum ibv_wc_status status = next_completion(id->send_cq).status;
	if (status == IBV_WC_SUCCESS || status == IBV_WC_RETRY_EXC_ERR)
		fail("the SRQ of another domain was not refused: %s", ibv_wc_status_str(status));
	printf("foreign SRQ: refused (%s)\n", ibv_wc_status_str(status));
	hang_up(endpoint, id);
}

int main(int count, char **words)
{
	if (count != 1 + ENDPOINT_WORDS)
		fail("usage: xrc_peer " ENDPOINT_USAGE);
	struct endpoint endpoint = parse_endpoint(words + 1);
	(endpoint.listens ? be_target : be_initiator)(endpoint);
}

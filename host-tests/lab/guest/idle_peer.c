/*
 * Holds a connection idle until the file WAKE appears, and fails on any completion or event
 * meanwhile. It then sends a message, checks the echo, and stays connected for ever.
 */
#include <poll.h>

#include "../../../transport/examples/linux/endpoint.h"

enum { LENGTH = 100, CHECK_MILLISECONDS = 200 };

static void expect_quiet(struct rdma_cm_id *id)
{
	struct pollfd events[] = {
		{ .fd = id->verbs->async_fd, .events = POLLIN },
		{ .fd = id->channel->fd, .events = POLLIN },
	};
	if (poll(events, 2, CHECK_MILLISECONDS))
		fail("an event came from %s", events[0].revents ? "the device" : "rdma_cm");
	struct ibv_wc completion;
	if (ibv_poll_cq(id->recv_cq, 1, &completion) || ibv_poll_cq(id->send_cq, 1, &completion))
		fail("a completion came: %s", ibv_wc_status_str(completion.status));
}

int main(int count, char **words)
{
	if (count != 2 + ENDPOINT_WORDS)
		fail("usage: idle_peer " ENDPOINT_USAGE " WAKE");
	struct endpoint endpoint = parse_endpoint(words + 1);
	struct rdma_cm_id *id = open_endpoint(endpoint, IBV_QPT_RC);
	struct ibv_qp_init_attr queues = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };
	must(rdma_create_qp(id, NULL, &queues));

	/* The peer is given no key, and no memory allows remote access. */
	static uint8_t messages[2][LENGTH];
	uint8_t *message = messages[0], *echo = messages[1], private_data = 0, theirs;
	uint32_t key = need(ibv_reg_mr(id->pd, messages, sizeof messages, IBV_ACCESS_LOCAL_WRITE))->lkey;
	struct ibv_sge into = { (uintptr_t)echo, LENGTH, key };
	struct ibv_recv_wr *refused_receive, receive = { .sg_list = &into, .num_sge = 1 };
	must(errno = ibv_post_recv(id->qp, &receive, &refused_receive));
	establish(endpoint, id, &private_data, &theirs, sizeof theirs);
	puts("connected");

	do
		expect_quiet(id);
	while (access(words[1 + ENDPOINT_WORDS], F_OK));

	for (size_t i = 0; i < LENGTH; i++)
		message[i] = i + 1;
	struct ibv_sge from = { (uintptr_t)message, LENGTH, key };
	struct ibv_send_wr *refused_send, send = {
		.sg_list = &from,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
	};
	must(errno = ibv_post_send(id->qp, &send, &refused_send));
	next_success(id->send_cq);
	if (next_success(id->recv_cq).byte_len != LENGTH || memcmp(message, echo, LENGTH))
		fail("the echo is wrong");
	puts("echoed");
	for (;;)
		expect_quiet(id);
}

/* What the Linux peers share: naming an endpoint, connecting by librdmacm, and polling. */
#pragma once

#include <arpa/inet.h>
#include <endian.h>
#include <errno.h>
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ENDPOINT_USAGE "listen|connect gid|ip ADDRESS PORT"
enum { ENDPOINT_WORDS = 4, POLL_MICROSECONDS = 1000, POLL_ATTEMPTS = 60 * 1000 };

#define fail(...) (fprintf(stderr, "error: " __VA_ARGS__), fputc('\n', stderr), exit(1))
/* For calls that return 0, and calls that return a pointer. Both kinds set errno. */
#define must(call) ((call) ? fail("%s: %s", #call, strerror(errno)) : (void)0)
#define need(call) ({ __auto_type value = (call); must_exist(value, #call); value; })

static inline void must_exist(const void *value, const char *call)
{
	if (!value)
		fail("%.*s: %s", (int)strcspn(call, "("), call, strerror(errno));
}

struct endpoint {
	bool listens;
	bool by_gid;
	const char *address;
	uint16_t port;
};

/* Reads the ENDPOINT_WORDS words of ENDPOINT_USAGE. */
static inline struct endpoint parse_endpoint(char **words)
{
	char *rest;
	unsigned long port = strtoul(words[3], &rest, 10);
	struct endpoint endpoint = {
		.listens = !strcmp(words[0], "listen"),
		.by_gid = !strcmp(words[1], "gid"),
		.address = words[2],
		.port = port,
	};
	if ((!endpoint.listens && strcmp(words[0], "connect")) ||
	    (!endpoint.by_gid && strcmp(words[1], "ip")) || *rest || !port || port > UINT16_MAX)
		fail("expected " ENDPOINT_USAGE);
	return endpoint;
}

/* Linux offers XRC only in the IB port space, which is also the usual one for GIDs. */
static inline enum rdma_port_space port_space(struct endpoint endpoint, enum ibv_qp_type type)
{
	if (endpoint.by_gid || type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV)
		return RDMA_PS_IB;
	return type == IBV_QPT_UD ? RDMA_PS_UDP : RDMA_PS_TCP;
}

/*
 * The first active InfiniBand port. Given no source, Linux picks one by a cached port state, which
 * concurrent cache updates can leave stale; it then finds no device.
 */
static inline struct sockaddr_ib first_active_port(void)
{
	struct sockaddr_ib source = { .sib_family = AF_IB, .sib_pkey = htobe16(0xffff) };
	for (struct ibv_context **card = need(rdma_get_devices(NULL)); *card; card++) {
		struct ibv_port_attr port;
		for (uint8_t number = 1; !ibv_query_port(*card, number, &port); number++)
			if (port.state == IBV_PORT_ACTIVE && port.link_layer == IBV_LINK_LAYER_INFINIBAND) {
				must(ibv_query_gid(*card, number, 0, (union ibv_gid *)&source.sib_addr));
				return source;
			}
	}
	fail("no InfiniBand port is active");
}

/*
 * A blocking rdma_cm ID with no queue pair yet: for a client, routed to the server; for a server,
 * the first request, with its private data in id->event.
 */
static inline struct rdma_cm_id *open_endpoint(struct endpoint endpoint, enum ibv_qp_type type)
{
	struct rdma_addrinfo info = { .ai_port_space = port_space(endpoint, type), .ai_qp_type = type };
	union {
		struct sockaddr any;
		struct sockaddr_ib ib;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	} address = { .ib = { 0 } };
	socklen_t length;

	if (endpoint.by_gid && inet_pton(AF_INET6, endpoint.address, &address.ib.sib_addr) == 1) {
		address.ib.sib_family = AF_IB;
		address.ib.sib_pkey = htobe16(0xffff);
		address.ib.sib_sid = htobe64((uint64_t)info.ai_port_space << 16 | endpoint.port);
		address.ib.sib_sid_mask = UINT64_MAX;
		length = sizeof address.ib;
	} else if (!endpoint.by_gid && inet_pton(AF_INET, endpoint.address, &address.v4.sin_addr) == 1) {
		address.v4.sin_family = AF_INET;
		address.v4.sin_port = htobe16(endpoint.port);
		length = sizeof address.v4;
	} else if (inet_pton(AF_INET6, endpoint.address, &address.v6.sin6_addr) == 1) {
		address.v6.sin6_family = AF_INET6;
		address.v6.sin6_port = htobe16(endpoint.port);
		length = sizeof address.v6;
	} else {
		fail("%s is not %s", endpoint.address, endpoint.by_gid ? "a GID" : "an IP address");
	}

	struct rdma_cm_id *id, *request;
	if (!endpoint.listens) {
		struct sockaddr_ib source;
		if (endpoint.by_gid) {
			source = first_active_port();
			info.ai_src_addr = (struct sockaddr *)&source;
			info.ai_src_len = sizeof source;
		}
		info.ai_dst_addr = &address.any;
		info.ai_dst_len = length;
		must(rdma_create_ep(&id, &info, NULL, NULL));
		return id;
	}
	info.ai_flags = RAI_PASSIVE;
	info.ai_src_addr = &address.any;
	info.ai_src_len = length;
	must(rdma_create_ep(&id, &info, NULL, NULL));
	must(rdma_listen(id, 1));
	puts("listening");
	must(rdma_get_request(id, &request));
	return request;
}

/* Connects or accepts with `mine` as private data, and copies the peer's into `theirs`. */
static inline void establish(struct endpoint endpoint, struct rdma_cm_id *id, const void *mine,
			     void *theirs, uint8_t length)
{
	struct rdma_conn_param parameters = {
		.private_data = mine,
		.private_data_len = length,
		.responder_resources = id->qp_type == IBV_QPT_RC,
		.initiator_depth = id->qp_type == IBV_QPT_RC,
		.retry_count = 7,
		.rnr_retry_count = 7,
	};
	if (!endpoint.listens)
		must(rdma_connect(id, &parameters));
	memcpy(theirs, id->event->param.conn.private_data, length);
	if (endpoint.listens)
		must(rdma_accept(id, &parameters));
}

/* The client hangs up, and the server waits for that. */
static inline void hang_up(struct endpoint endpoint, struct rdma_cm_id *id)
{
	if (endpoint.listens) {
		struct rdma_cm_event *event;
		must(rdma_get_cm_event(id->channel, &event));
		if (event->event != RDMA_CM_EVENT_DISCONNECTED)
			fail("expected a disconnection, got %s", rdma_event_str(event->event));
		rdma_ack_cm_event(event);
		/* A blocking ID would go on to wait for a second event. */
		must(rdma_migrate_id(id, need(rdma_create_event_channel())));
	}
	must(rdma_disconnect(id));
	puts("disconnected");
}

/* The next completion, whatever its status. */
static inline struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	for (int attempt = 0; attempt < POLL_ATTEMPTS; attempt++) {
		int count = ibv_poll_cq(cq, 1, &completion);
		if (count < 0)
			fail("cannot poll the completion queue");
		if (count)
			return completion;
		usleep(POLL_MICROSECONDS);
	}
	fail("no completion came");
}

static inline struct ibv_wc next_success(struct ibv_cq *cq)
{
	struct ibv_wc completion = next_completion(cq);
	if (completion.status != IBV_WC_SUCCESS)
		fail("a request ended with: %s", ibv_wc_status_str(completion.status));
	return completion;
}

/* Text from a peer may hold anything, so it is printed escaped. */
static inline void print_text(const char *label, const char *text, size_t capacity)
{
	printf("%s: ", label);
	for (size_t i = 0; i < capacity && text[i]; i++) {
		unsigned char byte = text[i];
		printf(byte >= ' ' && byte <= '~' && byte != '\\' ? "%c" : "\\x%02x", byte);
	}
	putchar('\n');
}

/*
 * One connection attempt through librdmacm, printing the private data that each side was given.
 * A listener accepts or rejects with DATA; a client sends DATA. With `ud` the exchange is SIDR.
 */
#include "../../../transport/examples/linux/endpoint.h"

static uint8_t parse_hex(const char *hex, uint8_t bytes[UINT8_MAX])
{
	size_t length = strlen(hex) / 2;
	if (strlen(hex) % 2 || length > UINT8_MAX)
		fail("DATA is not up to %d bytes in hexadecimal", UINT8_MAX);
	for (size_t i = 0; i < length; i++)
		if (sscanf(hex + 2 * i, "%2hhx", &bytes[i]) != 1)
			fail("DATA is not hexadecimal");
	return length;
}

/* The private data is in the same place for connections and for datagram services. */
static void print_event(const char *label, const struct rdma_cm_event *event)
{
	const uint8_t *bytes = event->param.conn.private_data;
	printf("%s: ", label);
	for (int i = 0; i < event->param.conn.private_data_len; i++)
		printf("%02x", bytes[i]);
	putchar('\n');
}

int main(int count, char **words)
{
	if (count != 4 + ENDPOINT_WORDS)
		fail("usage: cm_probe " ENDPOINT_USAGE " rc|ud accept|reject DATA");
	struct endpoint endpoint = parse_endpoint(words + 1);
	words += 1 + ENDPOINT_WORDS;
	enum ibv_qp_type type = strcmp(words[0], "ud") ? IBV_QPT_RC : IBV_QPT_UD;
	uint8_t data[UINT8_MAX];
	struct rdma_conn_param parameters = {
		.private_data = data,
		.private_data_len = parse_hex(words[2], data),
		.retry_count = 7,
	};

	struct rdma_cm_id *id = open_endpoint(endpoint, type);
	struct ibv_qp_init_attr queues = { .qp_type = type, .cap = { 1, 1, 1, 1, 0 } };
	must(rdma_create_qp(id, NULL, &queues));
	if (endpoint.listens) {
		print_event("request", id->event);
		if (!strcmp(words[1], "reject")) {
			must(rdma_reject(id, data, parameters.private_data_len));
			return 0;
		}
		must(rdma_accept(id, &parameters));
	} else if (rdma_connect(id, &parameters)) {
		if (!id->event || id->event->event == RDMA_CM_EVENT_ROUTE_RESOLVED)
			fail("rdma_connect: %s", strerror(errno));
		printf("reason: %d\n", id->event->status);
		print_event("rejection", id->event);
		return 0;
	} else {
		print_event("reply", id->event);
	}
	if (type == IBV_QPT_RC)
		hang_up(endpoint, id);
}

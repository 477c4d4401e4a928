#include "fedloc.h"

#include <math.h>
#include <string.h>

#define MAGIC 0x434f4c46u
#define NOT_HEARD_DBM (-105)
#define LEVELS 106
#define MOST_ROWS 0x100000u /* so that no size can overflow */

static uint32_t crc32_of(const uint8_t *bytes, uint32_t size) {
  uint32_t crc = 0xffffffffu;
  while (size--) {
    crc ^= *bytes++;
    for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (0xedb88320u & (0u - (crc & 1)));
  }
  return ~crc;
}

static int is_index(int32_t index, uint32_t count) { return index >= -1 && index < (int32_t)count; }

static int tables_fit(const fedloc_model *m, uint32_t names, uint32_t name_bytes) {
  const fedloc_header *h = &m->header;
  uint32_t corners = 0, n;
  for (n = 0; n < h->bssids; n++) if (m->ap_of_bssid[n] >= h->aps) return 0;
  for (n = 0; n < names; n++) if (m->name_offsets[n] >= name_bytes) return 0;
  for (n = 0; n < h->classes[FEDLOC_ROOMS]; n++) {
    const int16_t *room = m->room_table + 3 * n;
    if (!is_index(room[1], h->classes[FEDLOC_BUILDINGS]) || !is_index(room[2], h->classes[FEDLOC_FLOORS])) return 0;
  }
  for (n = 0; n < h->outlines; n++) {
    if (m->outline_table[3 * n + 2] < 0 || (corners += (uint32_t)m->outline_table[3 * n + 2]) > h->corners) return 0;
  }
  return !names || m->names[name_bytes - 1] == 0;
}

int fedloc_load(fedloc_model *m, const void *blob, size_t size) {
  const uint8_t *bytes = blob;
  const fedloc_header *h = &m->header;
  if (size < sizeof *h || (uintptr_t)blob % 16) return FEDLOC_NOT_A_MODEL;
  memcpy(&m->header, blob, sizeof *h);
  if (h->magic != MAGIC) return FEDLOC_NOT_A_MODEL;
  if (h->format != FEDLOC_FORMAT) return FEDLOC_OTHER_FORMAT;
  if (h->size > size || h->size < sizeof *h || crc32_of(bytes + 16, h->size - 16) != h->checksum) return FEDLOC_DAMAGED;

  const uint32_t *classes = h->classes;
  uint32_t all = h->aps | h->bssids | h->outlines | h->corners;
  m->outputs = 0;
  for (int head = 0; head < FEDLOC_HEADS; head++) {
    all |= classes[head];
    if (classes[head]) m->output_sizes[m->outputs++] = classes[head];
  }
  if (all >= MOST_ROWS || !h->aps || (classes[FEDLOC_XY] | 2) != 2) return FEDLOC_DAMAGED;
  if (h->position_zero < -128 || h->position_zero > 127) return FEDLOC_DAMAGED;
  const uint32_t names = classes[FEDLOC_BUILDINGS] + classes[FEDLOC_FLOORS] + classes[FEDLOC_ROOMS] + h->outlines;
  const uint32_t sizes[FEDLOC_SECTIONS] = {
      6 * h->bssids, 2 * h->bssids, h->aps, 2 * h->aps, LEVELS, 4 * LEVELS, 4 * classes[FEDLOC_PLACES],
      classes[FEDLOC_PLACES], 6 * classes[FEDLOC_ROOMS], 6 * h->outlines, 8 * h->corners, 4 * names,
      h->sections[12].size, h->sections[13].size};
  const void *at[FEDLOC_SECTIONS];
  for (int n = 0; n < FEDLOC_SECTIONS; n++) {
    const uint32_t offset = h->sections[n].offset;
    if (h->sections[n].size != sizes[n] || offset % 16 || offset > h->size || sizes[n] > h->size - offset) return FEDLOC_DAMAGED;
    at[n] = bytes + offset;
  }
  m->bssids = at[0], m->ap_of_bssid = at[1], m->peak_levels = at[2], m->radios = at[3];
  m->input_of_level = at[4], m->evidence_of_level = at[5], m->anchors = at[6], m->place_buildings = at[7];
  m->room_table = at[8], m->outline_table = at[9], m->corners_m = at[10], m->name_offsets = at[11];
  m->names = at[12], m->tflite = at[13], m->tflite_bytes = sizes[13];
  return tables_fit(m, names, sizes[12]) ? FEDLOC_LOADED : FEDLOC_DAMAGED;
}

static int find_ap(const fedloc_model *m, const uint8_t *bssid) {
  uint32_t low = 0, high = m->header.bssids;
  while (low < high) {
    uint32_t middle = (low + high) / 2;
    int order = memcmp(bssid, m->bssids + 6 * middle, 6);
    if (order == 0) return m->ap_of_bssid[middle];
    if (order < 0) high = middle;
    else low = middle + 1;
  }
  return -1;
}

/* Signal is unexplained if its AP is unknown, or louder than any survey heard it. The largest
 * such reading is forgiven: it may be a hotspot in someone's pocket. */
int fedloc_prepare(const fedloc_model *m, const fedloc_reading *readings, size_t count, int8_t *input) {
  float explained = 0, unexplained = 0, largest = 0;
  uint32_t radios = 0, first_radio = 0;
  memset(input, m->input_of_level[0], m->header.aps);
  for (size_t n = 0; n < count; n++) {
    int level = readings[n].dbm - NOT_HEARD_DBM;
    if (level <= 0 || readings[n].dbm >= 0) continue;
    int ap = find_ap(m, readings[n].bssid);
    float known = 0;
    if (ap >= 0) {
      if (m->input_of_level[level] > input[ap]) input[ap] = m->input_of_level[level];
      known = m->evidence_of_level[level < m->peak_levels[ap] ? level : m->peak_levels[ap]];
      if (radios == 0) first_radio = m->radios[ap];
      if (radios == 0 || m->radios[ap] != first_radio) radios++;
    }
    float excess = m->evidence_of_level[level] - known;
    explained += known;
    unexplained += excess;
    if (excess > largest) largest = excess;
  }
  if (unexplained - largest > m->header.foreign_ratio * explained) return FEDLOC_ELSEWHERE;
  return radios < m->header.radios_needed ? FEDLOC_TOO_LITTLE : FEDLOC_OK;
}

static int best_class(const int8_t *logits, uint32_t classes) {
  int best = classes ? 0 : -1;
  for (uint32_t n = 1; n < classes; n++) {
    if (logits[n] > logits[best]) best = (int)n;
  }
  return best;
}

/* The mean of the building's places, by probability. Returns their spread, or 0 if it has none. */
static float mean_place(const fedloc_model *m, const int8_t *logits, int building, float *x, float *y) {
  const int places = (int)m->header.classes[FEDLOC_PLACES];
  const float step_m = m->header.anchor_step_m, cell_m = m->header.cell_m;
  int best = -1;
  for (int n = 0; n < places; n++) {
    if (m->place_buildings[n] == building && (best < 0 || logits[n] > logits[best])) best = n;
  }
  if (best < 0) return 0;
  /* Measuring from the likeliest place keeps the sums small, and so precise. */
  const int16_t *from = m->anchors + 2 * best;
  float total = 0, sum_x = 0, sum_y = 0, squares = 0;
  for (int n = 0; n < places; n++) {
    if (m->place_buildings[n] != building) continue;
    float weight = expf(m->header.position_step * (float)(logits[n] - logits[best]));
    float dx = step_m * (float)(m->anchors[2 * n] - from[0]), dy = step_m * (float)(m->anchors[2 * n + 1] - from[1]);
    total += weight;
    sum_x += weight * dx;
    sum_y += weight * dy;
    squares += weight * (dx * dx + dy * dy);
  }
  sum_x /= total;
  sum_y /= total;
  *x = step_m * from[0] + sum_x;
  *y = step_m * from[1] + sum_y;
  return sqrtf(fabsf(squares / total - sum_x * sum_x - sum_y * sum_y) + cell_m * cell_m / 4);
}

/* The first outline on this floor that winds around the point, or -1. */
static int find_outline(const fedloc_model *m, int building, int floor, float x, float y) {
  const float *corners = m->corners_m;
  for (uint32_t n = 0; n < m->header.outlines; n++) {
    const int16_t *outline = m->outline_table + 3 * n;
    int winding = 0;
    for (int k = 0; k < outline[2] && outline[0] == building && outline[1] == floor; k++) {
      const float *a = corners + 2 * k, *b = corners + 2 * ((k + 1) % outline[2]);
      int rises = (b[1] > y) - (a[1] > y);
      if (rises && x < a[0] + (y - a[1]) * (b[0] - a[0]) / (b[1] - a[1])) winding += rises;
    }
    if (winding) return (int)n;
    corners += 2 * outline[2];
  }
  return -1;
}

static const char *name_of(const fedloc_model *m, uint32_t first, int index) {
  const char *name = index < 0 ? "" : m->names + m->name_offsets[first + (uint32_t)index];
  return name[0] ? name : NULL;
}

/* The index of `name` among the `count` names from `first`, or -1. */
static int find_name(const fedloc_model *m, uint32_t first, uint32_t count, const char *name) {
  for (int index = 0; index < (int)count; index++) {
    if (name_of(m, first, index) == name) return index;
  }
  return -1;
}

const char *fedloc_find_room(const fedloc_model *m, const char *building, const char *floor, double x_m, double y_m) {
  const fedloc_header *h = &m->header;
  const uint32_t building_count = h->classes[FEDLOC_BUILDINGS], floor_count = h->classes[FEDLOC_FLOORS];
  const int outline = find_outline(m, find_name(m, 0, building_count, building), find_name(m, building_count, floor_count, floor),
                                   (float)(x_m - h->origin_x_m), (float)(y_m - h->origin_y_m));
  return name_of(m, building_count + floor_count + h->classes[FEDLOC_ROOMS], outline);
}

void fedloc_guess(const fedloc_model *m, int status, const int8_t *const *outputs, fedloc_fix *fix) {
  const fedloc_header *h = &m->header;
  const int8_t *heads[FEDLOC_HEADS];
  for (int head = 0; head < FEDLOC_HEADS; head++) heads[head] = h->classes[head] ? *outputs++ : NULL;
  int building = best_class(heads[FEDLOC_BUILDINGS], h->classes[FEDLOC_BUILDINGS]);
  int floor = best_class(heads[FEDLOC_FLOORS], h->classes[FEDLOC_FLOORS]);
  int room = best_class(heads[FEDLOC_ROOMS], h->classes[FEDLOC_ROOMS]);
  float x = 0, y = 0, spread = mean_place(m, heads[FEDLOC_PLACES], building, &x, &y);
  if (heads[FEDLOC_XY]) {
    x = h->position_step * (float)(heads[FEDLOC_XY][0] - h->position_zero);
    y = h->position_step * (float)(heads[FEDLOC_XY][1] - h->position_zero);
    spread = h->cell_m;
  }
  if (room >= 0 && !m->room_table[3 * room]) {
    spread = 0, building = m->room_table[3 * room + 1], floor = m->room_table[3 * room + 2];
  }
  *fix = (fedloc_fix){status, spread > 0, NULL, NULL, NULL, 0, 0, 0, m};
  if (fix->has_position) {
    int outline = find_outline(m, building, floor, x, y);
    float radius = spread * h->radius_scale;
    if (outline >= 0) room = (int)h->classes[FEDLOC_ROOMS] + outline;
    fix->x_m = h->origin_x_m + (double)x;
    fix->y_m = h->origin_y_m + (double)y;
    fix->radius_m = radius > h->min_radius_m ? radius : h->min_radius_m;
  }
  fix->building = name_of(m, 0, building);
  fix->floor = name_of(m, h->classes[FEDLOC_BUILDINGS], floor);
  fix->room = name_of(m, h->classes[FEDLOC_BUILDINGS] + h->classes[FEDLOC_FLOORS], room);
}

void fedloc_decode(const fedloc_model *m, int status, const int8_t *const *outputs, fedloc_fix *fix) {
  if (status == FEDLOC_OK) fedloc_guess(m, status, outputs, fix);
  else *fix = (fedloc_fix){status, 0, NULL, NULL, NULL, 0, 0, 0, m};
}

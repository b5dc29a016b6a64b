// A room from 0 to 1 along each axis, open towards the camera, with two balls and a lamp in its ceiling. All is matt.

struct Sample {
    place: vec3f,
    normal: vec3f,
    light: vec3f,
    seed: u32,
}

@group(0) @binding(0) var<storage, read_write> samples: array<Sample>;
@group(0) @binding(1) var places: texture_storage_2d<rgba32float, write>;
@group(0) @binding(2) var normals: texture_storage_2d<rgba8snorm, write>;
@group(0) @binding(3) var cached: texture_2d<f32>;
// For each pixel: its colour with the cache, and then its indirect light by the cache, by many paths and by one.
@group(0) @binding(4) var<storage, read_write> pixels: array<array<f32, 12>>;

const EYE = vec3f(0.5, 0.5, -1.2);
const LAMP_SIDE = 0.3;
const LAMP = 14.0;
const PI = 3.14159265;

struct Hit {
    distance: f32,
    place: vec3f,
    normal: vec3f,
    albedo: vec3f,
}

var<private> seed: u32;

// From 0 to 1, by O'Neill's PCG.
fn random() -> f32 {
    seed = seed * 747796405u + 2891336453u;
    let word = ((seed >> ((seed >> 28u) + 4u)) ^ seed) * 277803737u;
    return f32((word ^ (word >> 22u)) >> 8u) / 16777216.0;
}

// A ray that leaves through the open side finds a black wall.
fn trace(origin: vec3f, ray: vec3f) -> Hit {
    let walls = (step(vec3f(), ray) - origin) / ray;
    let far = min(walls.x, min(walls.y, walls.z));
    let normal = -sign(ray) * vec3f(walls == vec3f(far));
    var albedo = vec3f(select(0.75, 0.0, normal.z > 0.0));
    if normal.x != 0.0 {
        albedo = select(vec3f(0.1, 0.65, 0.15), vec3f(0.75, 0.1, 0.1), normal.x > 0.0);
    }
    var hit = Hit(far, origin + far * ray, normal, albedo);
    for (var number = 0; number < 2; number++) {
        let ball = select(vec4f(0.3, 0.2, 0.6, 0.2), vec4f(0.72, 0.15, 0.35, 0.15), number == 1);
        let along = dot(ball.xyz - origin, ray);
        let gap = ball.xyz - origin - along * ray;
        let depth = ball.w * ball.w - dot(gap, gap);
        let distance = along - sqrt(max(depth, 0.0));
        if depth > 0.0 && distance > 1e-4 && distance < hit.distance {
            let place = origin + distance * ray;
            hit = Hit(distance, place, (place - ball.xyz) / ball.w, vec3f(0.8));
        }
    }
    return hit;
}

fn seen_at(point: vec2f) -> Hit {
    return trace(EYE, normalize(vec3f(point.x, 1.0 - point.y, 0.0) - EYE + 1e-6));
}

// What a white surface would reflect of the lamp's own light.
fn direct(hit: Hit) -> f32 {
    let way = vec3f(0.5, 0.999, 0.5) + LAMP_SIDE * vec3f(random() - 0.5, 0.0, random() - 0.5) - hit.place;
    let ray = normalize(way);
    let is_lit = trace(hit.place + 1e-4 * hit.normal, ray).distance > length(way) - 1e-3;
    let geometry = max(dot(hit.normal, ray), 0.0) * max(ray.y, 0.0) / max(dot(way, way), 0.01);
    return select(0.0, LAMP * LAMP_SIDE * LAMP_SIDE * geometry / PI, is_lit);
}

// The same for the light of other surfaces, by one path. This is what the cache learns.
fn indirect(start: Hit) -> vec3f {
    var hit = start;
    var share = vec3f(1.0);
    var light = vec3f();
    for (var bounce = 0; bounce < 4; bounce++) {
        let height = 2.0 * random() - 1.0;
        let angle = 2.0 * PI * random();
        let on_sphere = vec3f(sqrt(1.0 - height * height) * vec2f(cos(angle), sin(angle)), height);
        hit = trace(hit.place + 1e-4 * hit.normal, normalize(hit.normal + 0.999 * on_sphere));
        share *= hit.albedo;
        light += share * direct(hit);
    }
    return light;
}

@compute @workgroup_size(64)
fn sample(@builtin(global_invocation_id) at: vec3u) {
    seed = samples[at.x].seed + 2654435769u * at.x;
    let hit = seen_at(vec2f(random(), random()));
    let light = indirect(hit);
    samples[at.x] = Sample(hit.place, hit.normal, light, seed);
}

fn pixel(number: u32) -> vec2u {
    return vec2u(number % SIDE, number / SIDE);
}

@compute @workgroup_size(64)
fn look(@builtin(global_invocation_id) at: vec3u) {
    let hit = seen_at((vec2f(pixel(at.x)) + 0.5) / f32(SIDE));
    textureStore(places, pixel(at.x), vec4f(hit.place, 0.0));
    textureStore(normals, pixel(at.x), vec4f(hit.normal, 0.0));
}

@compute @workgroup_size(64)
fn shade(@builtin(global_invocation_id) at: vec3u) {
    seed = 2654435769u * at.x;
    let hit = seen_at((vec2f(pixel(at.x)) + 0.5) / f32(SIDE));
    let learnt = textureLoad(cached, pixel(at.x), 0).rgb;
    var lamp = 0.0;
    var traced = vec3f();
    for (var path = 0; path < 512; path++) {
        lamp += direct(hit) / 512.0;
        traced += indirect(hit) / 512.0;
    }
    let is_lamp = hit.place.y > 0.999 && all(abs(hit.place.xz - 0.5) < vec2f(LAMP_SIDE / 2.0));
    let colour = select(hit.albedo * (lamp + learnt), vec3f(LAMP), is_lamp);
    let one = indirect(hit);
    pixels[at.x] = array(
        colour.r, colour.g, colour.b, learnt.r, learnt.g, learnt.b, traced.r, traced.g, traced.b, one.r, one.g, one.b,
    );
}
